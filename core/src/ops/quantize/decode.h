// Dequantising on the CPU.
#pragma once

#include "cpu/vector.h"
#include "ops/quantize/kernels.h"

namespace polykern::quantize {
namespace {

template <class Stored, class R>
POLYKERN_INLINE void decode_run(const Stored* __restrict from, int64_t stride, int count, R scale,
                                R* __restrict to) {
  if constexpr (std::is_same_v<Stored, uint8_t>) {
    for (int i = 0; i < count / 2; ++i) {
      to[2 * i] = ((from[i * stride] & 15) - 8) * scale;
      to[2 * i + 1] = ((from[i * stride] >> 4) - 8) * scale;
    }
  } else {
    for (int i = 0; i < count; ++i) to[i] = from[i * stride] * scale;
  }
}

template <class Stored, class R>
void decode_as(const Quantized& quantized, int64_t row, int64_t first, int count, R* to) {
  const Stored* const from = quantized.q.at<Stored>(row);
  const int64_t stride = quantized.q.stride(), end = first + count,
                scales = quantized.scale.offset(row);
  for (int64_t at = first, group = first / quantized.group; at < end; ++group) {
    const int run = lesser((group + 1) * quantized.group, end) - at;
    const R scale =
        cpu::load_one(quantized.scale.elements, scales + group * quantized.scale.stride());
    const Stored* source = from + (std::is_same_v<Stored, uint8_t> ? at / 2 : at) * stride;
    // Told apart so that the compiler vectorises the first.
    stride == 1 ? decode_run(source, 1, run, scale, to)
                : decode_run(source, stride, run, scale, to);
    at += run, to += run;
  }
}

/// `count` numbers of a row, from an even `first` on.
template <class R>
POLYKERN_INLINE void decode(const Quantized& quantized, int64_t row, int64_t first, int count,
                            R* to) {
  if (quantized.nibbles()) return decode_as<uint8_t>(quantized, row, first, count, to);
  if (quantized.q.dtype() == DType::int8)
    return decode_as<int8_t>(quantized, row, first, count, to);
  decode_as<int32_t>(quantized, row, first, count, to);
}

}  // namespace
}  // namespace polykern::quantize
