// Frameworks map each large CPU tensor afresh, and faulting it in by 4 KB pages costs more than
// most kernels do. These hints let Linux use huge pages, as NumPy does for its own arrays.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <algorithm>

#include "polykern/tensor.h"

namespace polykern::bindings {

inline void prefer_huge_pages([[maybe_unused]] const TensorView& view) {
#if defined(__linux__)
  // Smaller blocks come from malloc's heap, which keeps its pages.
  constexpr int64_t kLeastBytes = 32 << 20;
  constexpr uintptr_t kHugePage = 2 << 20;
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
