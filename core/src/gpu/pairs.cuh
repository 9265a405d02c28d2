// Converting 16-bit floats two at a time. The first of a pair is in its word's low half.
#pragma once

#include <type_traits>

#include "gpu/elements.cuh"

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

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;

/// `operation` on words as pairs of T.
template <class T, class Operation, class... Words>
__device__ __forceinline__ uint32_t on_pairs(const Operation& operation, Words... words) {
  const PairOf<T> result = operation(reinterpret_cast<const PairOf<T>&>(words)...);
  return reinterpret_cast<const uint32_t&>(result);
}

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>([](auto x, auto y) { return __hsub2(x, y); }, a, b);
}

/// a b + c, rounded once.
template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return on_pairs<T>([](auto x, auto y, auto z) { return __hfma2(x, y, z); }, a, b, c);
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
