// Turning quantised weights into pairs of 16-bit floats, exactly and without conversions: a code
// goes into the low bits of a number whose last place is 1, and that number is taken off.
#pragma once

#include "gpu/pairs.cuh"

namespace polykern::linear {

template <class T>
constexpr uint32_t kUnitPair = std::is_same_v<T, gpu::Float16> ? 0x64006400 : 0x43004300;

/// The signed bytes `first` and `first + 1` of a word.
template <class T>
__device__ __forceinline__ uint32_t pair_of_bytes(uint32_t word, int first) {
  const uint32_t spread = 0x4140 + first * 0x0101;
  if constexpr (std::is_same_v<T, gpu::Float16>) {
    return gpu::subtract_pairs<T>(gpu::pick_bytes(word ^ 0x80808080, 0x64, spread),
                                  kUnitPair<T> | 0x00800080);
  } else {
    // bfloat16 has room for seven bits, so the sign's -128 comes from the other side.
    const uint32_t both = gpu::pick_bytes(word, 0x43, spread);
    return gpu::subtract_pairs<T>(both & 0xff7fff7f, both & 0xff80ff80);
  }
}

/// The two weights in a word's byte.
template <class T>
__device__ __forceinline__ uint32_t pair_of_nibbles(uint32_t word, int byte) {
  const uint32_t both = gpu::pick_bytes(word, word >> 4, 0x4400 + byte * 0x1111);
  return gpu::subtract_pairs<T>((both & 0x000f000f) | kUnitPair<T>, kUnitPair<T> | 0x00080008);
}

}  // namespace polykern::linear
