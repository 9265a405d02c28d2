// The CPU's blocked GEMM in floating point. A task takes a tile of the result, and converts blocks
// of both operands into scratch memory as it goes, so any dtype or layout costs the same.
#pragma once

#include "cpu/micro_gemm.h"
#include "gemm/cpu/epilogue.h"

namespace polykern::gemm {
namespace {

constexpr int kTall = 192, kWide = 256, kDeep = 256, kPad = 16;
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

/// Fills to[mn][k], or to[k][mn] if `mn_major`.
template <class Source, class R, int Pitch>
void read_block(const Source& source, int64_t mn0, int size_mn, int64_t k0, int size_k,
                bool mn_major, R (*to)[Pitch]) {
  const bool stored_mn_major = source.operand.mn_major, transposes = mn_major != stored_mn_major;
  const int64_t row = stored_mn_major ? k0 : mn0, column = stored_mn_major ? mn0 : k0;
  const int rows = stored_mn_major ? size_k : size_mn, size = stored_mn_major ? size_mn : size_k;
  constexpr int kAtOnce = 8;
  R spare[kAtOnce][greater(kWide, kDeep)] = {};
  for (int i = 0; i < rows; i += kAtOnce) {
    for (int j = 0; j < lesser(kAtOnce, rows - i); ++j)
      source.read(row + i + j, column, size, transposes ? spare[j] : to[i + j]);
    for (int k = 0; k < size && transposes; ++k) {
      for (int j = 0; j < kAtOnce; ++j) to[k][i + j] = spare[j][k];
    }
  }
}

template <class R>
void round_to_float16(R* acc, int count) {
  if constexpr (std::is_same_v<R, float>) {
    for (int i = 0; i < count; i += kLanes<R>)
      store(acc + i, widen<Float16>(narrow<Float16>(load(acc + i))));
  }
}

template <class R>
void add_block(Scratch<R>& scratch, int rows, int columns, int size_k, bool float16_accumulators) {
  const int vectors = ceil_div(columns, kLanes<R>);
  const int step = float16_accumulators ? kRoundingK : size_k,
            rows_at_once = float16_accumulators ? 12 : rows;
  for (int row = 0; row < rows; row += rows_at_once) {
    const int count = lesser(rows_at_once, rows - row);
    for (int k0 = 0; k0 < size_k; k0 += step) {
      MicroGemm<R>{scratch.tall[row] + k0,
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
  with_real_type(last.out.dtype(), [&]<class R>(R) {
    auto* scratches = workspace.take<Scratch<R>>(workers);
    if (workspace.counting()) return;
    for_each_task(
        context, workers, ceil_div(height, kTall) * across, [&](int64_t worker, int64_t task) {
          Scratch<R>& scratch = scratches[worker];
          const int64_t top = task / across * kTall, first = task % across * kWide;
          const int rows = lesser<int64_t>(kTall, height - top),
                    columns = lesser<int64_t>(kWide, width - first);
          std::memset(scratch.acc, 0, rows * sizeof scratch.acc[0]);
          // Lanes past the last column must not hold numbers that are slow to multiply.
          if (columns % kLanes<R>)
            std::memset(scratch.wide, 0, lesser<int64_t>(kDeep, depth) * sizeof scratch.wide[0]);
          for (int64_t k0 = 0; k0 < depth; k0 += kDeep) {
            const int size_k = lesser<int64_t>(kDeep, depth - k0);
            read_block(tall, top, rows, k0, size_k, false, scratch.tall);
            read_block(wide, first, columns, k0, size_k, true, scratch.wide);
            add_block(scratch, rows, columns, size_k, float16_accumulators);
          }
          for (int i = 0; i < rows && !swapped; ++i)
            finish(last, top + i, first, columns, scratch.acc[i]);
          for (int i = 0; i < columns && swapped; ++i)
            finish_gathered<kTall>(last, first + i, top, rows, scratch.acc[0] + i, kWide + kPad);
        });
  });
}

}  // namespace
}  // namespace polykern::gemm
