// Two 16-bit floats in a word, the first in its low half.
#pragma once

#include <type_traits>

#include "gpu/vendor.cuh"

namespace polykern::gpu {

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    const auto pair = __floats2half2_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  } else {
    const auto pair = __floats2bfloat162_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

template <class T>
__device__ __forceinline__ void unpack_pair(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, Float16>) {
    values[0] = to_float(__ushort_as_half(word));
    values[1] = to_float(__ushort_as_half(word >> 16));
  } else {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  }
}

}  // namespace polykern::gpu
