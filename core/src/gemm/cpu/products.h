// The ways in which the main loop multiplies a block of each operand, and how each fills a line of
// the scratch. A line runs along the axis that its operand is stored along.
#pragma once

#include "cpu/micro_gemm.h"
#include "gemm/cpu/epilogue.h"

#if defined(__AVX512F__)
#include "cpu/packed_gemm.h"
#endif

namespace polykern::gemm {
namespace {

constexpr int kTall = 384, kWide = 256, kPad = 16;
/// So many lines stay in the first cache between being read and being multiplied, and the next ones
/// arrive meanwhile.
constexpr int kStrip = 24;

/// It has room for `Blocks` of the wide operand along K.
template <class Word, class Acc, int Deep, int Blocks>
struct alignas(64) Scratch {
  static constexpr int kBlocks = Blocks;
  Word tall[kTall][Deep + kPad], wide[Blocks][Deep][kWide + kPad];
  Acc acc[kTall][kWide + kPad];
};

/// A part of an operand.
struct Window {
  int64_t mn0, k0;
  int size_mn, size_k;
};

/// What one product adds to: `rows` of the accumulators from `top` on.
struct Strip {
  int top, rows, columns, size_k;
  /// Otherwise the accumulators hold nothing yet.
  bool adds;
};

/// Runs are too short for the hardware to see the next ones coming.
template <class Source>
POLYKERN_INLINE void prefetch_after(const Source& source, int64_t row, int64_t column, int size) {
  constexpr int kAhead = 12;
  if (row + kAhead < source.operand.rows.count) source.prefetch(row + kAhead, column, size);
}

/// Any floating dtype, converted to R.
template <class R>
struct InFloats {
  static constexpr int kDeep = 128;
  using Word = R;
  using Memory = Scratch<R, R, kDeep, 1>;
  struct Scope {};

  bool float16_accumulators;

  static int block_size_k() { return kDeep; }
  static int strip_rows() { return kStrip; }
  static int words_for(int size_k) { return size_k; }

  template <class Source>
  POLYKERN_INLINE static void read_line(const Source& source, const Window& at, int i, R* line) {
    const bool down = source.operand.mn_major;
    const int64_t row = (down ? at.k0 : at.mn0) + i, column = down ? at.mn0 : at.k0;
    const int size = down ? at.size_mn : at.size_k;
    prefetch_after(source, row, column, size);
    source.read(row, column, size, line);
  }

  void multiply(Memory& scratch, int block, const Strip& strip) const {
    const auto [top, rows, columns, size_k, adds] = strip;
    constexpr int kRoundingK = 16;  // As on tensor cores.
    const int vectors = ceil_div(columns, kLanes<R>);
    const int step = float16_accumulators ? kRoundingK : size_k,
              rows_at_once = float16_accumulators ? 12 : rows;
    for (int row = 0; row < rows; row += rows_at_once) {
      const int count = lesser(rows_at_once, rows - row);
      for (int k0 = 0; k0 < size_k; k0 += step) {
        MicroGemm<R>{scratch.tall[row] + k0,
                     kDeep + kPad,
                     1,
                     scratch.wide[block][k0],
                     kWide + kPad,
                     scratch.acc[top + row],
                     kWide + kPad,
                     lesser(step, size_k - k0),
                     adds || k0 > 0}
            .run(count, vectors);
        for (int i = 0; i < count && float16_accumulators; ++i)
          round_to_float16(scratch.acc[top + row + i], columns);
      }
    }
  }

 private:
  static void round_to_float16(R* acc, int count) {
    if constexpr (std::is_same_v<R, float>) {
      for (int i = 0; i < count; i += kLanes<R>)
        store(acc + i, widen<Float16>(narrow<Float16>(load(acc + i))));
    }
  }
};

#if defined(__AVX512F__)
/// BFloat16 or int8_t, with neighbours along K in each word.
template <class T>
struct InWords {
  /// Tiles take a while to load and store their accumulators, so they go deeper.
  static constexpr int kDeep = 256;
  using Word = float;
  using Memory = Scratch<float, typename TileGemm<T>::Acc, kDeep, 4>;
  using Scope = TileScope;

  static int block_size_k() { return (why_no_amx() ? kDeep / 2 : kDeep) * kPacked<T>; }
  /// AMX keeps a part of the wide operand in the first cache instead.
  static int strip_rows() { return why_no_amx() ? kStrip : kTall; }
  static int words_for(int size_k) { return padded_words<T>(size_k); }

  template <class Source>
  POLYKERN_INLINE static void read_line(const Source& source, const Window& at, int i,
                                        float* line) {
    if (!source.operand.mn_major) {
      alignas(64) T spare[kDeep * kPacked<T>];
      prefetch_after(source, at.mn0 + i, at.k0, at.size_k);
      if (source.read_as_pairs(at.mn0 + i, at.k0, at.size_k, line)) return;
      return pack_along(elements(source, at.mn0 + i, at.k0, at.size_k, spare), at.size_k, line);
    }
    alignas(64) T spare[kPacked<T>][kTall];
    const T* lines[kPacked<T>] = {};
    for (int j = 0, k = i * kPacked<T>; j < kPacked<T> && k < at.size_k; ++j, ++k) {
      prefetch_after(source, at.k0 + k, at.mn0, at.size_mn);
      lines[j] = elements(source, at.k0 + k, at.mn0, at.size_mn, spare[j]);
    }
    pack_across<T>(lines, at.size_mn, line);
  }

  void multiply(Memory& scratch, int block, const Strip& strip) const {
    multiply_packed<T>(
        {scratch.tall[0], kDeep + kPad, scratch.wide[block][0], kWide + kPad,
         scratch.acc[strip.top], kWide + kPad, int(ceil_div(strip.size_k, kPacked<T>)), strip.adds},
        strip.rows, ceil_div(strip.columns, kTileSide));
  }

 private:
  /// A contiguous run of a row, in `spare` if need be.
  template <class Source>
  static const T* elements(const Source& source, int64_t row, int64_t column, int size, T* spare) {
    const RowsView& rows = source.operand.rows;
    if (sizeof(T) == 1 || rows.dtype() == DType::bfloat16)
      return contiguous(rows.at<T>(row, column), rows.stride(), size, spare);
    if (source.read_as_pairs(row, column, size, reinterpret_cast<float*>(spare))) return spare;
    alignas(64) float values[2 * kDeep];
    source.read(row, column, size, values);
    for (int i = 0; i < size; i += 2 * kLanes<float>)
      _mm512_storeu_ps(spare + i, pairs_along(load(values + i), load(values + i + kLanes<float>)));
    return spare;
  }
};
#endif

}  // namespace
}  // namespace polykern::gemm
