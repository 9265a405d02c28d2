// A large CPU tensor often has fresh pages, since malloc maps it anew or has trimmed its heap.
// Faulting it in by 4 KB pages costs more than most kernels do. These hints let Linux use huge
// pages, as NumPy does for its own arrays.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <algorithm>

#include "polykern/tensor.h"

namespace polykern::bindings {

inline void prefer_huge_pages([[maybe_unused]] const TensorView& view) {
#if defined(__linux__)
  constexpr uintptr_t kHugePage = 2 << 20;
  constexpr int64_t kLeastBytes = 2 * kHugePage;  // It holds a whole one, wherever it starts.
  if (view.device.device_type != kDLCPU) return;
  const int64_t bytes = view.elements() * size_of(view.dtype);
  const auto ascends = [](int64_t stride) { return stride > 0; };
  if (bytes < kLeastBytes || !std::all_of(view.strides, view.strides + view.rank, ascends)) return;

  const auto address = reinterpret_cast<uintptr_t>(view.data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  (void)madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace polykern::bindings
