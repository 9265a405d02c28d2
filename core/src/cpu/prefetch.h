#pragma once

#include "runtime/portable.h"

namespace polykern::cpu {
namespace {

/// Asks for `size` contiguous elements, into the second cache.
template <int Rank>
POLYKERN_INLINE void prefetch_row(const Strided<Rank>& tensor, int64_t offset, int size) {
  const int width = size_of(tensor.dtype);
  const char* row = static_cast<const char*>(tensor.data) + offset * width;
  for (int byte = 0; byte < size * width; byte += 64) __builtin_prefetch(row + byte, 0, 2);
}

}  // namespace
}  // namespace polykern::cpu
