// The CPU's blocked GEMM. A task takes a tile of the result, and converts blocks of both operands
// into scratch memory as it goes, so any dtype or layout costs the same.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/transpose.h"
#include "gemm/cpu/products.h"

namespace polykern::gemm {
namespace {

/// What the main loop reads an operand through.
struct DenseSource {
  Operand operand;

  template <class R>
  void read(int64_t row, int64_t column, int size, R* to) const {
    read_row(operand.rows.elements, operand.rows.offset(row, column), size, to);
  }

  /// A source may have a short way to whole vectors of bfloat16. This says whether it took one.
  bool read_as_pairs(int64_t, int64_t, int, float*) const { return false; }

  POLYKERN_INLINE void prefetch(int64_t row, int64_t column, int size) const {
    if (operand.rows.stride() == 1)
      prefetch_row(operand.rows.elements, operand.rows.offset(row, column), size);
  }
};

/// Fills to[mn][k], or to[k][mn] if `mn_major`, where k counts words.
template <class Products, class Source, class Word, int Pitch>
void read_block(const Source& source, const Window& at, bool mn_major, Word (*to)[Pitch]) {
  const bool stored_mn_major = source.operand.mn_major, transposes = mn_major != stored_mn_major;
  const int words = Products::words_for(at.size_k);
  const int rows = stored_mn_major ? words : at.size_mn,
            size = stored_mn_major ? at.size_mn : words;
  if (!transposes) {
    for (int i = 0; i < rows; ++i) Products::read_line(source, at, i, to[i]);
    return;
  }
  alignas(64) Word spare[kLanes<Word>][kTall + kPad] = {};
  for (int i = 0; i < rows; i += kLanes<Word>) {
    const int count = lanes_for<Word>(rows - i);
    for (int j = 0; j < count; ++j) Products::read_line(source, at, i + j, spare[j]);
    transpose(spare[0], kTall + kPad, count, size, to[0] + i, Pitch);
  }
}

/// Writes `count` rows of `size` results, whose accumulators are the columns of `acc`.
template <class Word, class Acc>
void finish_transposed(const Epilogue& last, int64_t row, int64_t column, int count, int size,
                       const Acc (*acc)[kWide + kPad]) {
  alignas(64) Acc lines[kLanes<Word>][kTall + kPad];
  for (int i = 0; i < count; ++i) {
    if (i % kLanes<Word> == 0) {
      transpose(reinterpret_cast<const Word*>(acc[0] + i), kWide + kPad, size, kLanes<Word>,
                reinterpret_cast<Word*>(lines[0]), kTall + kPad);
    }
    finish(last, row + i, column, size, lines[i % kLanes<Word>]);
  }
}

/// Tall tiles convert the wide operand less often, but every worker needs as many as the others.
/// 32 divides it, as quantised sources need. Results do not depend on it.
POLYKERN_INLINE int64_t tile_height(int64_t height, int64_t across, int workers, int most) {
  const int64_t rounds = ceil_div(ceil_div(height, most) * across, workers);
  const int64_t down = greater<int64_t>(rounds * workers / greater<int64_t>(across, 1), 1);
  return clamped<int64_t>(ceil_div(ceil_div(height, down), 32) * 32, 32, most);
}

template <class Products, class Source>
void multiply_as(const Products& products, const Source& left, const Source& right,
                 const Epilogue& last, const Context& context, Workspace& workspace) {
  // The wide operand must be transposed if it is K-major, so then it is the smaller.
  const bool swapped = !right.operand.mn_major && left.operand.size_mn() < right.operand.size_mn();
  const Source &tall = swapped ? right : left, &wide = swapped ? left : right;
  const int64_t height = tall.operand.size_mn(), width = wide.operand.size_mn(),
                depth = left.operand.size_k();
  const int64_t across = ceil_div(width, kWide);
  const int workers =
      threads_for_gemm(context, left.operand.size_mn(), right.operand.size_mn(), depth);
  // If all of K fits, a worker keeps its columns of the wide operand from one task to the next.
  // Those then share the second cache with a lower tile.
  using Memory = typename Products::Memory;
  const int step = Products::block_size_k();
  const bool keeps = depth <= Memory::kBlocks * step && height > 2 * kTall * workers;
  const int64_t each =
      tile_height(height, across, workers, keeps && depth > step ? kTall / 2 : kTall);
  const int64_t down = ceil_div(height, each);
  // Strips would cut an MN-major operand's runs short.
  const int strip = tall.operand.mn_major ? kTall : Products::strip_rows();
  auto* scratches = workspace.take<Memory>(workers);
  auto* kept_columns = workspace.take<int64_t>(workers);
  if (workspace.counting()) return;

  for (int worker = 0; worker < workers; ++worker) kept_columns[worker] = -1;
  for_each_task(context, workers, down * across, [&](int64_t worker, int64_t task) {
    [[maybe_unused]] const typename Products::Scope scope;
    auto& scratch = scratches[worker];
    const int64_t top = (keeps ? task % down : task / across) * each;
    const int64_t first = (keeps ? task / down : task % across) * kWide;
    const int rows = lesser<int64_t>(each, height - top),
              columns = lesser<int64_t>(kWide, width - first);
    const bool has_wide = keeps && kept_columns[worker] == first;
    kept_columns[worker] = first;
    if (depth == 0) std::memset(scratch.acc, 0, rows * sizeof scratch.acc[0]);
    for (int64_t k0 = 0; k0 < depth; k0 += step) {
      const int size_k = lesser<int64_t>(step, depth - k0), block = keeps ? k0 / step : 0;
      auto& own = scratch.wide[block];
      // Lanes past the last column must not hold numbers that are slow to multiply.
      if (!has_wide && (keeps || k0 == 0) && columns % kLanes<typename Products::Word>)
        std::memset(own, 0, Products::words_for(size_k) * sizeof own[0]);
      if (!has_wide) read_block<Products>(wide, {first, k0, columns, size_k}, true, own);
      for (int row = 0; row < rows; row += strip) {
        const int count = lesser(strip, rows - row);
        read_block<Products>(tall, {top + row, k0, count, size_k}, false, scratch.tall);
        products.multiply(scratch, block, {row, count, columns, size_k, k0 > 0});
      }
    }
    for (int i = 0; i < rows && !swapped; ++i)
      finish(last, top + i, first, columns, scratch.acc[i]);
    if (swapped)
      finish_transposed<typename Products::Word>(last, first, top, columns, rows, scratch.acc);
  });
}

/// Where the CPU gains by it, bfloat16 is multiplied in pairs. A quantised or float32 operand
/// beside it is then rounded, as on a GPU.
template <class Source>
void multiply(const Source& left, const Source& right, const Epilogue& last,
              bool float16_accumulators, const Context& context, Workspace& workspace) {
#if defined(__AVX512F__)
  const bool is_bfloat16 =
      left.operand.rows.dtype() == DType::bfloat16 || right.operand.rows.dtype() == DType::bfloat16;
  if (is_bfloat16 && !float16_accumulators && prefers_bfloat16_pairs())
    return multiply_as(InWords<BFloat16>{}, left, right, last, context, workspace);
#endif
  with_real_type(last.out.dtype(), [&]<class R>(R) {
    multiply_as(InFloats<R>{float16_accumulators}, left, right, last, context, workspace);
  });
}

}  // namespace
}  // namespace polykern::gemm
