// What the host does for Hopper's kernels.
#pragma once

#include <cstdint>

namespace polykern::gpu::hopper {

/// Whether the device is a Hopper, and this build has its code.
bool runs_on(int device);

/// The driver describes tensors only for a thread with a context, which a new one lacks.
void bind_context();

/// Tells TMA about a tensor. It must be a grid-constant parameter of the kernel.
struct alignas(128) TensorMap {
  uint64_t words[16];
};

/// Five axes, innermost first, of which the first is contiguous. Boxes are `box_rows` of 128 bytes
/// and arrive as swizzled panels, with zeros for whatever lies outside the sizes. `data` must
/// be readable even if no box covers it.
struct MappedTensor {
  const void* data;
  int element_bytes;
  uint64_t sizes[5], byte_strides[4];
  uint32_t box_rows;
};

TensorMap describe(const MappedTensor& tensor);

}  // namespace polykern::gpu::hopper
