// Dequantises contiguous weights a vector at a time.
#pragma once

#include "cpu/bfloat16_pairs.h"
#include "ops/quantize/kernels.h"

namespace polykern::linear {
namespace {

using namespace cpu;

constexpr int kFloats = kLanes<float>;
using Ints = VectorOf<int32_t, kFloats>::type;

POLYKERN_INLINE Ints load_bytes(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(
      _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(__aarch64__)
  int32_t four;
  std::memcpy(&four, from, sizeof four);
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

/// The weight in each lane's low four bits.
POLYKERN_INLINE Vec<float> low_nibbles(Ints bytes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(
      0xffff, __m512i(bytes), Vec<float>{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
#else
  return __builtin_convertvector((bytes & 15) - 8, Vec<float>);
#endif
}

/// The part of a row of weights from `first` on, which 32 divides.
struct Run {
  const int8_t* bytes;
  const float* scales;
  int64_t first, stride;
  int shift;

  POLYKERN_INLINE Run(const quantize::Quantized& weight, int64_t row, int64_t first)
      : bytes(weight.q.at<int8_t>(row) + (first >> weight.nibbles())),
        scales(weight.scale.at<float>(row)),
        first(first),
        stride(weight.scale.stride()),
        // Without groups, the shift leaves 0.
        shift(weight.scale.size > 1 ? __builtin_ctz(weight.group) : 62) {}

  POLYKERN_INLINE const float* scale_of(int i) const {
    return scales + ((first + i) >> shift) * stride;
  }
  POLYKERN_INLINE Vec<float> int8(int i) const {
    return __builtin_convertvector(load_bytes(bytes + i), Vec<float>);
  }
};

/// As many pairs of vectors as there are in `count`. Returns how many numbers that was.
int decode_vectors(const quantize::Quantized& weight, int64_t row, int64_t first, int count,
                   float* to) {
  if (weight.q.stride() != 1) return 0;
  constexpr std::make_integer_sequence<int, kFloats> kEach;
  const bool nibbles = weight.nibbles();
  const Run run(weight, row, first);
  int i = 0;
  for (; i + 2 * kFloats <= count; i += 2 * kFloats) {
    const float scale = *run.scale_of(i);
    if (nibbles) {
      const Ints bytes = load_bytes(run.bytes + i / 2);
      const Vec<float> even = low_nibbles(bytes) * scale, odd = low_nibbles(bytes >> 4) * scale;
      store(to + i, interleave<0>(even, odd, kEach));
      store(to + i + kFloats, interleave<1>(even, odd, kEach));
    } else {
      for (const int j : {i, i + kFloats}) store(to + j, run.int8(j) * scale);
    }
  }
  return i;
}

#if defined(__AVX512F__)
/// All `count` as pairs of bfloat16, if they fill whole vectors. Four bits pick one of their
/// group's 16 values.
POLYKERN_INLINE bool decode_pairs(const quantize::Quantized& weight, int64_t row, int64_t first,
                                  int count, float* to) {
  if (weight.q.stride() != 1 || count % (2 * kFloats)) return false;
  const bool nibbles = weight.nibbles();
  const Run run(weight, row, first);
  for (int i = 0; i < count; i += 2 * kFloats) {
    const float scale = *run.scale_of(i);
    if (nibbles) {
      // The lookup reads five bits, so the table holds each value twice.
      const Vec<float> values = low_nibbles(lane_numbers<Ints>()) * scale;
      const Ints bytes = load_bytes(run.bytes + i / 2);
      _mm512_storeu_si512(to + i / 2,
                          _mm512_permutexvar_epi16(__m512i((bytes & 15) | bytes << 12),
                                                   __m512i(pairs_along(values, values))));
    } else {
      store(to + i / 2, pairs_along(run.int8(i) * scale, run.int8(i + kFloats) * scale));
    }
  }
  return true;
}
#endif

}  // namespace
}  // namespace polykern::linear
