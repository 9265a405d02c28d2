// GEMMs with quantised weights. The shared main loop dequantises them a block at a time. With only
// a few tokens, they are instead dequantised straight into registers.
#include "gemm/cpu/mainloop.h"
#include "ops/linear/cpu/few_tokens.h"
#include "ops/linear/cpu/weight_vectors.h"
#include "ops/linear/kernels.h"
#include "ops/quantize/decode.h"

namespace polykern::linear {
namespace {

constexpr int kTaskRows = 64;

/// The tokens, or else the weights.
struct Source : DenseSource {
  const quantize::Quantized* weight = nullptr;

  template <class R>
  void read(int64_t row, int64_t column, int size, R* to) const {
    if (!weight) return DenseSource::read(row, column, size, to);
    int done = 0;
    if constexpr (std::is_same_v<R, float>) done = decode_vectors(*weight, row, column, size, to);
    if (done < size) quantize::decode(*weight, row, column + done, size - done, to + done);
  }

#if defined(__AVX512F__)
  POLYKERN_INLINE bool read_as_pairs(int64_t row, int64_t column, int size, float* to) const {
    return weight && decode_pairs(*weight, row, column, size, to);
  }
#endif

  POLYKERN_INLINE void prefetch(int64_t row, int64_t column, int size) const {
    const int shift = weight && weight->nibbles();
    DenseSource::prefetch(row, column >> shift, size >> shift);
    if (weight) __builtin_prefetch(Run(*weight, row, column).scale_of(0), 0, 2);
  }
};

Source source_of(const RowsView& x) { return {{Operand{x}.natural()}}; }

Source source_of(const quantize::Quantized& weight, bool mn_major) {
  RowsView shape = weight.q;
  shape.size = weight.size;
  return {{{shape, mn_major}}, &weight};
}

/// For 4 bits, each two vectors of x hold their even elements and then their odd ones.
template <bool Nibbles, int Rows, int Tokens>
void dot_rows(const quantize::Quantized& weight, int64_t first, const float* x,
              float (*results)[kTaskRows], int place) {
  const int8_t* rows[Rows];
  const float* scales[Rows];
  for (int i = 0; i < Rows; ++i) {
    const int64_t row = lesser(first + i, weight.q.count - 1);
    rows[i] = weight.q.at<int8_t>(row), scales[i] = weight.scale.at<float>(row);
  }
  const int64_t size = weight.size, group = weight.group, stride = weight.scale.stride();
  // Rows are too short for the hardware to see the next ones coming.
  const int64_t ahead =
      first + 2 * Rows <= weight.q.count ? weight.q.at<int8_t>(first + Rows) - rows[0] : 0;
  Vec<float> totals[Rows * Tokens] = {};
  for (int64_t k = 0, nth = 0; k < size; nth += stride) {
    Vec<float> acc[Rows * Tokens] = {};
    for (const int64_t end = lesser(k + group, size); k < end; k += kFloats << Nibbles) {
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) {
        __builtin_prefetch(rows[i] + (k >> Nibbles) + ahead, 0, 2);
        const Ints bytes = load_bytes(rows[i] + (k >> Nibbles));
        const Vec<float> low = Nibbles ? low_nibbles(bytes)
                                       : __builtin_convertvector(bytes, Vec<float>),
                         high = low_nibbles(bytes >> 4);
#pragma GCC unroll 4
        for (int j = 0; j < Tokens; ++j) {
          acc[i * Tokens + j] += low * load(x + j * size + k);
          if (Nibbles) acc[i * Tokens + j] += high * load(x + j * size + k + kFloats);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Tokens; ++i) totals[i] += acc[i] * scales[i / Tokens][nth];
  }
  for (int i = 0; i < Rows * Tokens; ++i)
    results[i % Tokens][place + i / Tokens] = sum_of_lanes(totals[i]);
}

template <bool Nibbles>
void multiply_few(const WeightOnly& pass, const Context& context, float* x) {
  const int64_t size = pass.weight.size, channels = pass.weight.q.count;
  const int tokens = pass.x.count;
  for (int token = 0; token < tokens; ++token) {
    for (int64_t k = 0; k < size; k += 2 * kFloats) {
      float values[2 * kFloats];
      read_row(pass.x.elements, pass.x.offset(token, k), 2 * kFloats, values);
      for (int i = 0; i < 2 * kFloats; ++i)
        x[token * size + k + (Nibbles ? i / 2 + i % 2 * kFloats : i)] = values[i];
    }
  }
  const int threads = threads_for_gemm(context, tokens, channels, size);
  for_each_task(context, threads, ceil_div(channels, kTaskRows), [&](int64_t, int64_t task) {
    float results[kFewTokens][kTaskRows];
    const int64_t first = task * kTaskRows;
    const int count = lesser<int64_t>(kTaskRows, channels - first);
    constexpr int kMany = kVectorRegisters == 32 ? 3 : 2;
    for (int i = 0; i < count; i += 4) {
      int token = 0;
      for (; token + kMany <= tokens; token += kMany)
        dot_rows<Nibbles, 4, kMany>(pass.weight, first + i, x + token * size, results + token, i);
      for (; token < tokens; ++token)
        dot_rows<Nibbles, 4, 1>(pass.weight, first + i, x + token * size, results + token, i);
    }
    for (int token = 0; token < tokens; ++token)
      finish(pass.epilogue, token, first, count, results[token]);
  });
}

}  // namespace

template <Isa>
void multiply_weight_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace) {
  const quantize::Quantized& weight = pass.weight;
  if (pass.x.count > kFewTokens || pass.x.dtype() == DType::float64 || weight.q.stride() != 1 ||
      weight.size % (2 * kFloats)) {
    return multiply(source_of(pass.x), source_of(weight, false), pass.epilogue, false, context,
                    workspace);
  }
  float* x = workspace.take<float>(pass.x.count * weight.size);
  if (!workspace.counting())
    (weight.nibbles() ? multiply_few<true> : multiply_few<false>)(pass, context, x);
}

template <Isa>
void multiply_weight_back_cpu(const WeightOnly& pass, const Context& context,
                              Workspace& workspace) {
  multiply(source_of(pass.x), source_of(pass.weight, true), pass.epilogue, false, context,
           workspace);
}

template void multiply_weight_cpu<kIsa>(const WeightOnly&, const Context&, Workspace&);
template void multiply_weight_back_cpu<kIsa>(const WeightOnly&, const Context&, Workspace&);

}  // namespace polykern::linear
