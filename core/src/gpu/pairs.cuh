// Converting 16-bit floats two at a time. The first of a pair is in its word's low half.
#pragma once

#include <type_traits>

#include "gpu/elements.cuh"

namespace polykern::gpu {

template <class T>
__device__ __forceinline__ void unpack_pair(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, Float16>) {
    values[0] = to_float(float16_of_bits(word));
    values[1] = to_float(float16_of_bits(word >> 16));
  } else {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  }
}

/// An even number of neighbours of any floating type, in one access.
template <int Count, class T>
__device__ __forceinline__ void load_pairs(const T* from, float* values) {
  const auto pack = Pack<T, Count>::load(from);
  if constexpr (sizeof(T) == 2) {
    uint32_t words[Count / 2];
    memcpy(words, &pack, sizeof words);
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) unpack_pair<T>(words[i], values + 2 * i);
  } else {
    pack.unpack(values);
  }
}

template <int Count, class T>
__device__ __forceinline__ void store_pairs(T* to, const float* values) {
  Pack<T, Count> pack;
  if constexpr (sizeof(T) == 2) {
    uint32_t words[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    memcpy(&pack, words, sizeof words);
  } else {
    memcpy(&pack, values, sizeof pack);
  }
  pack.store(to);
}

}  // namespace polykern::gpu
