// The CPU's blocked GEMM in floating point. A task takes a tile of the result, and converts blocks
// of both operands into scratch memory as it goes, so any dtype or layout costs the same. Where
// the CPU gains by it, bfloat16 operands are multiplied in pairs, and otherwise in float32.
#pragma once

#include "cpu/micro_gemm.h"
#include "cpu/transpose.h"
#include "gemm/cpu/epilogue.h"

namespace polykern::gemm {
namespace {

constexpr int kTall = 384, kWide = 256, kDeep = 128, kPad = 16;
/// As on tensor cores.
constexpr int kRoundingK = 16;

template <class R>
struct alignas(64) Scratch {
  R tall[kTall][kDeep + kPad], wide[kDeep][kWide + kPad], acc[kTall][kWide + kPad];
};

/// What the main loop reads an operand through.
struct DenseSource {
  Operand operand;

  template <class R>
  void read(int64_t row, int64_t column, int size, R* to) const {
    read_row(operand.rows.elements, operand.rows.offset(row, column), size, to);
  }
};

/// Fills to[mn][k], or to[k][mn] if `mn_major`. With `Pairs`, each k there stands for two.
template <bool Pairs, class Source, class R, int Pitch>
void read_block(const Source& source, int64_t mn0, int size_mn, int64_t k0, int size_k,
                bool mn_major, R (*to)[Pitch]) {
  constexpr int kLongest = greater(kTall, greater(kWide, kDeep));
  const bool stored_mn_major = source.operand.mn_major, transposes = mn_major != stored_mn_major;
  const int steps = ceil_div(size_k, 1 + Pairs);
  const int rows = stored_mn_major ? steps : size_mn, size = stored_mn_major ? size_mn : steps;
  alignas(64) R spare[kLanes<R>][kLongest + kPad] = {}, singles[2 * kLongest] = {};
  const auto read_line = [&](int i, R* line) {
    if constexpr (!Pairs) {
      stored_mn_major ? source.read(k0 + i, mn0, size, line) : source.read(mn0 + i, k0, size, line);
    } else if (stored_mn_major) {
      R* const second = singles + kLongest;
      source.read(k0 + 2 * i, mn0, size, singles);
      2 * i + 1 < size_k ? source.read(k0 + 2 * i + 1, mn0, size, second)
                         : void(std::memset(second, 0, size * sizeof(R)));
      for (int j = 0; j < size; j += kLanes<R>)
        store(line + j, pairs_of_rows(load(singles + j), load(second + j)));
    } else {
      source.read(mn0 + i, k0, size_k, singles);
      for (int j = 0; j < size; j += kLanes<R>)
        store(line + j, pairs_along(load(singles + 2 * j), load(singles + 2 * j + kLanes<R>)));
    }
  };
  for (int i = 0; i < rows; i += kLanes<R>) {
    const int count = lanes_for<R>(rows - i);
    for (int j = 0; j < count; ++j) read_line(i + j, transposes ? spare[j] : to[i + j]);
    if (transposes) transpose(spare[0], kLongest + kPad, count, size, to[0] + i, Pitch);
  }
}

template <class R>
void round_to_float16(R* acc, int count) {
  if constexpr (std::is_same_v<R, float>) {
    for (int i = 0; i < count; i += kLanes<R>)
      store(acc + i, widen<Float16>(narrow<Float16>(load(acc + i))));
  }
}

template <bool Pairs, class R>
void add_block(Scratch<R>& scratch, int rows, int columns, int size_k, bool float16_accumulators) {
  const int vectors = ceil_div(columns, kLanes<R>);
  const int step = float16_accumulators ? kRoundingK : size_k,
            rows_at_once = float16_accumulators ? 12 : rows;
  for (int row = 0; row < rows; row += rows_at_once) {
    const int count = lesser(rows_at_once, rows - row);
    for (int k0 = 0; k0 < size_k; k0 += step) {
      MicroGemm<R, Pairs>{scratch.tall[row] + k0,
                          kDeep + kPad,
                          1,
                          scratch.wide[k0],
                          kWide + kPad,
                          scratch.acc[row],
                          kWide + kPad,
                          lesser(step, size_k - k0),
                          true}
          .run(count, vectors);
      for (int i = 0; i < count && float16_accumulators; ++i)
        round_to_float16(scratch.acc[row + i], columns);
    }
  }
}

template <bool Pairs, class Source, class R>
void accumulate(const Source& tall, const Source& wide, int64_t top, int rows, int64_t first,
                int columns, bool float16_accumulators, Scratch<R>& scratch) {
  const int64_t depth = tall.operand.size_k();
  for (int64_t k0 = 0; k0 < depth; k0 += kDeep << Pairs) {
    const int size_k = lesser<int64_t>(kDeep << Pairs, depth - k0);
    read_block<Pairs>(tall, top, rows, k0, size_k, false, scratch.tall);
    read_block<Pairs>(wide, first, columns, k0, size_k, true, scratch.wide);
    add_block<Pairs>(scratch, rows, columns, ceil_div(size_k, 1 + Pairs), float16_accumulators);
  }
}

/// Tall tiles convert the wide operand less often, but every worker needs as many as the others.
/// 32 divides it, as quantised sources need. Results do not depend on it.
POLYKERN_INLINE int64_t tile_height(int64_t height, int64_t across, int workers) {
  const int64_t rounds = ceil_div(ceil_div(height, kTall) * across, workers);
  const int64_t down = greater<int64_t>(rounds * workers / greater<int64_t>(across, 1), 1);
  return clamped<int64_t>(ceil_div(ceil_div(height, down), 32) * 32, 32, kTall);
}

/// `left` has the floating dtype. A quantised `right` is rounded to it if they go in pairs.
template <class Source>
void multiply(const Source& left, const Source& right, const Epilogue& last,
              bool float16_accumulators, const Context& context, Workspace& workspace) {
  // The wide operand must be transposed if it is K-major, so then it is the smaller.
  const bool swapped = !right.operand.mn_major && left.operand.size_mn() < right.operand.size_mn();
  const Source &tall = swapped ? right : left, &wide = swapped ? left : right;
  const int64_t height = tall.operand.size_mn(), width = wide.operand.size_mn(),
                depth = left.operand.size_k();
  const int64_t across = ceil_div(width, kWide);
  const int workers =
      threads_for_gemm(context, left.operand.size_mn(), right.operand.size_mn(), depth);
  const int64_t each = tile_height(height, across, workers);
  with_real_type(last.out.dtype(), [&]<class R>(R) {
    auto* scratches = workspace.take<Scratch<R>>(workers);
    if (workspace.counting()) return;
    constexpr bool kHasPairs = kIsa == Isa::avx512 && std::is_same_v<R, float>;
    const bool in_pairs = left.operand.rows.dtype() == DType::bfloat16 && prefers_bfloat16_pairs();
    const auto add_all = in_pairs ? accumulate<kHasPairs, Source, R> : accumulate<false, Source, R>;
    for_each_task(
        context, workers, ceil_div(height, each) * across, [&](int64_t worker, int64_t task) {
          Scratch<R>& scratch = scratches[worker];
          const int64_t top = task / across * each, first = task % across * kWide;
          const int rows = lesser<int64_t>(each, height - top),
                    columns = lesser<int64_t>(kWide, width - first);
          std::memset(scratch.acc, 0, rows * sizeof scratch.acc[0]);
          // Lanes past the last column must not hold numbers that are slow to multiply.
          if (columns % kLanes<R>)
            std::memset(scratch.wide, 0, lesser<int64_t>(kDeep, depth) * sizeof scratch.wide[0]);
          add_all(tall, wide, top, rows, first, columns, float16_accumulators, scratch);
          for (int i = 0; i < rows && !swapped; ++i)
            finish(last, top + i, first, columns, scratch.acc[i]);
          for (int i = 0; i < columns && swapped; ++i)
            finish_gathered<kTall>(last, first + i, top, rows, scratch.acc[0] + i, kWide + kPad);
        });
  });
}

}  // namespace
}  // namespace polykern::gemm
