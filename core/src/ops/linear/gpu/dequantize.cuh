// Turning quantised weights into pairs of 16-bit floats, exactly and without conversions: a value
// goes into the low bits of a number whose last place is 1, and that number is taken off.
#pragma once

#include "gpu/pairs.cuh"

namespace polykern::linear {

/// The size of the smallest group, of which every other is a multiple.
constexpr int kSubgroup = 32;

/// Here and below, numbers are divided by 2^Shift.
template <class T, int Shift>
constexpr uint32_t kBasePair =
    0x00010001 * (std::is_same_v<T, gpu::Float16> ? (25 - Shift) << 10 : (134 - Shift) << 7);

/// The signed bytes `first` and `first + 1` of a word.
template <class T, int Shift = 0>
__device__ __forceinline__ uint32_t pair_of_bytes(uint32_t word, int first) {
  constexpr uint32_t kBase = kBasePair<T, Shift>;
  const uint32_t both = gpu::pick_bytes(word, word, 0x1100 + first * 0x1111);
  // A sign counts as -128, so it comes from the other side.
  return gpu::subtract_pairs<T>(gpu::mask_and_set(both, 0x007f007f, kBase),
                                gpu::mask_and_set(both, 0x00800080, kBase));
}

/// The two weights in a word's byte.
template <class T, int Shift = 0>
__device__ __forceinline__ uint32_t pair_of_nibbles(uint32_t word, int byte) {
  constexpr uint32_t kBase = kBasePair<T, Shift>;
  const uint32_t both = gpu::pick_bytes(word, word >> 4, 0x4400 + byte * 0x1111);
  return gpu::subtract_pairs<T>(gpu::mask_and_set(both, 0x000f000f, kBase), kBase | 0x00080008);
}

/// The left operands of a subgroup's two MMAs, from `quantized_value(word, half)`: this lane's
/// eight values of each of its two rows. They stay in the order of the words.
template <class T, int Bits, class Stored>
__device__ __forceinline__ void convert_subgroup(gpu::TileWords (&left)[2],
                                                 const Stored& quantized_value) {
#pragma unroll
  for (int w = 0; w < 8; ++w) {
    const int step = w / 4, half = w % 2, later = w / 2 % 2;
    left[step][w % 4] = Bits == 8 ? pair_of_bytes<T>(quantized_value(step, half), 2 * later)
                                  : pair_of_nibbles<T>(quantized_value(0, half), 2 * step + later);
  }
}

}  // namespace polykern::linear
