// A GEMM with so few rows that only reading the right operand counts. It goes from memory straight
// into registers, a few of its rows at a time. A task takes a run of the result's columns.
#pragma once

#include "gemm/cpu/epilogue.h"

namespace polykern::gemm {
namespace {

constexpr int kFewRows = 4, kStreams = 4;

POLYKERN_INLINE bool has_few_rows(const Gemm& pass) {
  const Operand left = pass.left.natural(), right = pass.right.natural();
  return left.size_mn() <= kFewRows && !left.mn_major && left.rows.stride() == 1 &&
         right.rows.stride() == 1 && left.rows.dtype() == right.rows.dtype() && left.size_k() > 0 &&
         !pass.float16_accumulators;
}

/// Dot products with the K-major rows from `first` on.
template <class T, int Rows>
void add_dots(const RowsView& left, int row, const RowsView& right, int64_t first, int count,
              Real<T>* results, int pitch) {
  const T* x[Rows];
  for (int j = 0; j < Rows; ++j) x[j] = left.at<T>(row + j);
  for (int column = 0; column < count; column += kStreams) {
    const T* streams[kStreams];
    for (int i = 0; i < kStreams; ++i)
      streams[i] = right.at<T>(first + lesser(column + i, count - 1));
    // Rows are too short for the hardware to see the next ones coming.
    const int64_t ahead = first + column + 2 * kStreams <= right.count
                              ? right.at<T>(first + column + kStreams) - streams[0]
                              : 0;
    Vec<T> acc[kStreams * Rows] = {};
    const auto add = [&](int64_t k, int lanes) {
#pragma GCC unroll 4
      for (int i = 0; i < kStreams; ++i) {
        __builtin_prefetch(streams[i] + k + ahead, 0, 2);
        const Vec<T> values = load(streams[i] + k, 1, lanes);
#pragma GCC unroll 2
        for (int j = 0; j < Rows; ++j) acc[i * Rows + j] += values * load(x[j] + k, 1, lanes);
      }
    };
    int64_t k = 0;
    for (; k + kLanes<T> <= left.size; k += kLanes<T>) add(k, kLanes<T>);
    if (k < left.size) add(k, left.size - k);
    for (int i = 0; i < kStreams * Rows; ++i)
      results[i % Rows * pitch + column + i / Rows] = sum_of_lanes(acc[i]);
  }
}

/// Sums of the MN-major rows' parts from `first` on, each times a number of the left.
template <class T>
void add_multiples(const RowsView& left, const RowsView& right, int64_t first, int count,
                   Real<T>* results, int pitch) {
  std::memset(results, 0, left.count * pitch * sizeof *results);
  for (int64_t k = 0; k < left.size; k += kStreams) {
    const int present = lesser<int64_t>(kStreams, left.size - k);
    const T* streams[kStreams];
    Real<T> factors[kFewRows][kStreams];
    for (int i = 0; i < present; ++i) {
      streams[i] = right.at<T>(k + i, first);
      for (int j = 0; j < left.count; ++j)
        factors[j][i] = load_one(left.elements, left.offset(j, k + i));
    }
    const int64_t ahead =
        k + 4 * kStreams <= left.size ? right.at<T>(k + 3 * kStreams, first) - streams[0] : 0;
    for (int column = 0; column < count; column += kLanes<T>) {
      Vec<T> values[kStreams];
#pragma GCC unroll 4
      for (int i = 0; i < kStreams; ++i) {
        if (i < present) __builtin_prefetch(streams[i] + column + ahead, 0, 2);
        values[i] =
            i < present ? load(streams[i] + column, 1, lanes_for<T>(count - column)) : Vec<T>{};
      }
      for (int j = 0; j < left.count; ++j) {
        Vec<T> sum{};
#pragma GCC unroll 4
        for (int i = 0; i < kStreams; ++i) sum += values[i] * (i < present ? factors[j][i] : 0);
        store(results + j * pitch + column, load(results + j * pitch + column) + sum);
      }
    }
  }
}

void multiply_few_rows(const Gemm& pass, const Context& context) {
  constexpr int kLongest = 512;
  const RowsView left = pass.left.natural().rows;
  const Operand right = pass.right.natural();
  const int64_t width = right.size_mn(), each = right.mn_major ? kLongest : 64;
  const int threads = threads_for_gemm(context, left.count, width, left.size);
  with_float_type(left.dtype(), [&]<class T>(T) {
    parallel_for(context, threads, ceil_div(width, each), [&](int64_t task) {
      alignas(64) Real<T> results[kFewRows][kLongest];
      const int64_t first = task * each;
      const int count = lesser(each, width - first);
      if (right.mn_major) add_multiples<T>(left, right.rows, first, count, results[0], kLongest);
      for (int row = 0; row < left.count && !right.mn_major; row += 2) {
        (row + 1 < left.count ? add_dots<T, 2> : add_dots<T, 1>)(left, row, right.rows, first,
                                                                 count, results[row], kLongest);
      }
      for (int row = 0; row < left.count; ++row)
        finish(pass.epilogue, row, first, count, results[row]);
    });
  });
}

}  // namespace
}  // namespace polykern::gemm
