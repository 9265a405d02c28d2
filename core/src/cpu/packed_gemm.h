// Operands whose words hold neighbours along the depth, and their products. It is for AVX-512
// alone. A word travels as the bits of a float.
#pragma once

#include "cpu/amx.h"
#include "cpu/micro_gemm.h"

namespace polykern::cpu {
namespace {

template <class T>
constexpr int kPacked = 4 / sizeof(T);

/// The words that `count` elements take, in whole tiles.
template <class T>
POLYKERN_INLINE int padded_words(int count) {
  return ceil_div(count, kTileSide * kPacked<T>) * kTileSide;
}

/// The elements themselves if they are contiguous, and otherwise a copy in `spare`.
template <class T>
POLYKERN_INLINE const T* contiguous(const T* from, int64_t stride, int count, T* spare) {
  if (stride == 1) return from;
  copy(from, stride, spare, 1, count);
  return spare;
}

/// Packs one line that runs along the depth. It fills whole vectors, with zeros past `count`.
template <class T>
POLYKERN_INLINE void pack_along(const T* from, int count, float* to) {
  constexpr int kEach = kVectorBytes / sizeof(T);
  for (; count >= kEach; count -= kEach, from += kEach, to += kLanes<float>)
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  if (count > 0)
    _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(T)) - 1, from));
}

/// Word j takes element j of each line, or 0 if that line is null. It fills whole vectors too.
template <class T>
POLYKERN_INLINE void pack_across(const T* const (&lines)[kPacked<T>], int count, float* to) {
  for (int j = 0; j < count; j += kLanes<float>) {
    const __mmask16 lanes = (1u << lanes_for<float>(count - j)) - 1;
    Words words{};
#pragma GCC unroll 4
    for (int i = 0; i < kPacked<T>; ++i) {
      if (!lines[i]) continue;
      const __m512i wide =
          sizeof(T) == 1
              ? _mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(lanes, lines[i] + j))
              : _mm512_maskz_cvtepu16_epi32(0xffff, _mm256_maskz_loadu_epi16(lanes, lines[i] + j));
      words |= Words(wide) << 8 * sizeof(T) * i;
    }
    store(to + j, Vec<float>(words));
  }
}

/// `TileGemm`, which in bfloat16 also serves CPUs that have AVX-512 BF16 and no AMX.
template <class T>
void multiply_packed(const TileGemm<T>& gemm, int rows, int vectors) {
  if constexpr (sizeof(T) == 2) {
    if (why_no_amx()) {
      return MicroGemm<float, true>{gemm.a, gemm.a_pitch, 1,          gemm.b,  gemm.b_pitch,
                                    gemm.c, gemm.c_pitch, gemm.depth, gemm.add}
          .run(rows, vectors);
    }
  }
  gemm.run(rows, vectors);
}

}  // namespace
}  // namespace polykern::cpu
