// AVX-512's products of bfloat16 pairs. A pair travels as the bits of a float. The instructions are
// written out, so that the compiler can't use them where the CPU has not been asked.
#pragma once

#include "cpu/transpose.h"
#include "runtime/isa.h"

namespace polykern::cpu {
namespace {

/// Each lane gains the dot product of its pair in `row` with the pair at `factor`.
template <class V>
POLYKERN_INLINE void add_pair_products(V& sum, V row, const float* factor) {
  uint32_t bits;
  std::memcpy(&bits, factor, sizeof bits);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(row), "v"(Words{} + bits));
}

/// Neighbouring lanes of `first` and then of `second` become pairs.
template <class V>
POLYKERN_INLINE V pairs_along(V first, V second) {
  V pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

/// Each lane of `first` is paired with the same lane of `second`.
template <class V>
POLYKERN_INLINE V pairs_of_rows(V first, V second) {
  constexpr std::make_integer_sequence<int, kLanes<float>> kEach;
  return pairs_along(interleave<0>(first, second, kEach), interleave<1>(first, second, kEach));
}

}  // namespace
}  // namespace polykern::cpu
