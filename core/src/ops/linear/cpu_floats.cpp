// Products in floating point. A task takes a tile of the result, and converts blocks of both sides
// into scratch memory as it goes, so any dtype, layout or code costs the same. With only a few
// tokens, quantised weights are instead decoded straight into registers.
#include "cpu/product.h"
#include "ops/linear/finish.h"
#include "ops/quantize/decode.h"

namespace polykern::linear {
namespace {

constexpr int kTall = 192, kWide = 256, kDeep = 256, kPad = 16;
/// As on tensor cores.
constexpr int kTermsPerRounding = 16;

template <class R>
struct alignas(64) Scratch {
  R tall[kTall][kDeep + kPad], wide[kDeep][kWide + kPad], sums[kTall][kWide + kPad];
};

/// A side whose rows are tensors' or codes'.
struct Source {
  Side side;
  const quantize::Codes* codes = nullptr;

  /// Fills to[line][term], or to[term][line] if `terms_down`.
  template <class R, int Pitch>
  void read(int64_t line, int lines, int64_t term, int terms, bool terms_down,
            R (*to)[Pitch]) const {
    const int64_t row = side.terms_down ? term : line, column = side.terms_down ? line : term;
    const int rows = side.terms_down ? terms : lines, size = side.terms_down ? lines : terms;
    const auto read_into = [&](int i, R* values) {
      if (codes) return quantize::decode(*codes, row + i, column, size, values);
      read_row(side.rows.elements, side.rows.offset(row + i, column), size, values);
    };
    constexpr int kAtOnce = 8;
    R spare[kAtOnce][greater(kWide, kDeep)] = {};
    for (int i = 0; i < rows; i += kAtOnce) {
      for (int j = 0; j < lesser(kAtOnce, rows - i); ++j)
        read_into(i + j, terms_down == side.terms_down ? to[i + j] : spare[j]);
      for (int k = 0; k < size && terms_down != side.terms_down; ++k) {
        for (int j = 0; j < kAtOnce; ++j) to[k][i + j] = spare[j][k];
      }
    }
  }
};

template <class R>
void round_to_float16(R* sums, int count) {
  if constexpr (std::is_same_v<R, float>) {
    for (int i = 0; i < count; i += kLanes<R>)
      store(sums + i, widen<Float16>(narrow<Float16>(load(sums + i))));
  }
}

template <class R>
void add_block(Scratch<R>& scratch, int rows, int columns, int terms, bool float16_sums) {
  const int vectors = ceil_div(columns, kLanes<R>);
  const int step = float16_sums ? kTermsPerRounding : terms,
            rows_at_once = float16_sums ? 12 : rows;
  for (int row = 0; row < rows; row += rows_at_once) {
    const int count = lesser(rows_at_once, rows - row);
    for (int term = 0; term < terms; term += step) {
      cpu::Product<R>{scratch.tall[row] + term,
                      kDeep + kPad,
                      1,
                      scratch.wide[term],
                      kWide + kPad,
                      scratch.sums[row],
                      kWide + kPad,
                      lesser(step, terms - term),
                      true}
          .run(count, vectors);
      for (int i = 0; i < count && float16_sums; ++i)
        round_to_float16(scratch.sums[row + i], columns);
    }
  }
}

void multiply(const Source& left, const Source& right, const Epilogue& last, bool float16_sums,
              const Context& context, Workspace& workspace) {
  // The wide side must be transposed if its terms lie along its rows, so then it is the smaller.
  const bool swapped = !right.side.terms_down && left.side.lines() < right.side.lines();
  const Source &tall = swapped ? right : left, &wide = swapped ? left : right;
  const int64_t height = tall.side.lines(), width = wide.side.lines(), depth = left.side.terms();
  const int64_t across = ceil_div(width, kWide);
  const int workers = threads_for_product(context, left.side.lines(), right.side.lines(), depth);
  with_real_type(last.out.dtype(), [&]<class R>(R) {
    auto* scratches = workspace.take<Scratch<R>>(workers);
    if (workspace.counting()) return;
    for_each_task(
        context, workers, ceil_div(height, kTall) * across, [&](int64_t worker, int64_t task) {
          Scratch<R>& scratch = scratches[worker];
          const int64_t top = task / across * kTall, first = task % across * kWide;
          const int rows = lesser<int64_t>(kTall, height - top),
                    columns = lesser<int64_t>(kWide, width - first);
          std::memset(scratch.sums, 0, rows * sizeof scratch.sums[0]);
          // Lanes past the last column must not hold numbers that are slow to multiply.
          if (columns % kLanes<R>)
            std::memset(scratch.wide, 0, lesser<int64_t>(kDeep, depth) * sizeof scratch.wide[0]);
          for (int64_t term = 0; term < depth; term += kDeep) {
            const int terms = lesser<int64_t>(kDeep, depth - term);
            tall.read(top, rows, term, terms, false, scratch.tall);
            wide.read(first, columns, term, terms, true, scratch.wide);
            add_block(scratch, rows, columns, terms, float16_sums);
          }
          for (int i = 0; i < rows && !swapped; ++i)
            finish(last, top + i, first, columns, scratch.sums[i]);
          for (int i = 0; i < columns && swapped; ++i)
            finish_gathered<kTall>(last, first + i, top, rows, scratch.sums[0] + i, kWide + kPad);
        });
  });
}

Source source_of(const quantize::Codes& codes, bool terms_down) {
  RowsView shape = codes.q;
  shape.size = codes.size;
  return {{shape, terms_down}, &codes};
}

constexpr int kFewTokens = 12, kTaskRows = 64, kFloats = kLanes<float>;
using Ints = VectorOf<int32_t, kFloats>::type;

POLYKERN_INLINE Ints load_bytes(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(
      _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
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

/// For 4 bits, each two vectors of x hold their even terms and then their odd ones.
template <bool Nibbles, int Rows, int Tokens>
void dot_rows(const quantize::Codes& weight, int64_t first, const float* x,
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
    Vec<float> sums[Rows * Tokens] = {};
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
          sums[i * Tokens + j] += low * load(x + j * size + k);
          if (Nibbles) sums[i * Tokens + j] += high * load(x + j * size + k + kFloats);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Tokens; ++i) totals[i] += sums[i] * scales[i / Tokens][nth];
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
  const int threads = threads_for_product(context, tokens, channels, size);
  for_each_task(context, threads, ceil_div(channels, kTaskRows), [&](int64_t, int64_t task) {
    float results[kFewTokens][kTaskRows];
    const int64_t first = task * kTaskRows;
    const int count = lesser<int64_t>(kTaskRows, channels - first);
    constexpr int kMany = kIsa == Isa::avx512 ? 3 : 2;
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
void multiply_floats_cpu(const Product& pass, const Context& context, Workspace& workspace) {
  multiply({pass.left.natural()}, {pass.right.natural()}, pass.epilogue, pass.float16_sums, context,
           workspace);
}

template <Isa>
void multiply_weight_cpu(const WeightOnly& pass, const Context& context, Workspace& workspace) {
  const quantize::Codes& weight = pass.weight;
  if (pass.x.count > kFewTokens || pass.x.dtype() == DType::float64 || weight.q.stride() != 1 ||
      weight.size % (2 * kFloats)) {
    return multiply({Side{pass.x}.natural()}, source_of(weight, false), pass.epilogue, false,
                    context, workspace);
  }
  float* x = workspace.take<float>(pass.x.count * weight.size);
  if (!workspace.counting())
    (weight.nibbles() ? multiply_few<true> : multiply_few<false>)(pass, context, x);
}

template <Isa>
void multiply_weight_back_cpu(const WeightOnly& pass, const Context& context,
                              Workspace& workspace) {
  multiply({Side{pass.x}.natural()}, source_of(pass.weight, true), pass.epilogue, false, context,
           workspace);
}

template <Isa>
void sum_columns_cpu(const ColumnSums& pass, const Context& context) {
  const RowsView& rows = pass.rows;
  with_real_type(rows.dtype(), [&]<class R>(R) {
    parallel_for(context, threads_for(context, rows.count * rows.size), ceil_div(rows.size, kWide),
                 [&](int64_t task) {
                   const int count = lesser<int64_t>(kWide, rows.size - task * kWide);
                   R values[kWide];
                   double sums[kWide] = {};
                   for (int64_t row = 0; row < rows.count; ++row) {
                     read_row(rows.elements, rows.offset(row, task * kWide), count, values);
                     for (int i = 0; i < count; ++i) sums[i] += values[i];
                   }
                   for (int i = 0; i < count; ++i)
                     store_one(pass.sums, pass.sums.offset(task * kWide + i), sums[i]);
                 });
  });
}

template void multiply_floats_cpu<kIsa>(const Product&, const Context&, Workspace&);
template void multiply_weight_cpu<kIsa>(const WeightOnly&, const Context&, Workspace&);
template void multiply_weight_back_cpu<kIsa>(const WeightOnly&, const Context&, Workspace&);
template void sum_columns_cpu<kIsa>(const ColumnSums&, const Context&);

}  // namespace polykern::linear
