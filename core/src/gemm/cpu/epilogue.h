// The epilogue on the CPU.
#pragma once

#include "cpu/rows.h"
#include "gemm/gemm.h"
#include "math/vector_math.h"

namespace polykern::gemm {
namespace {

using namespace cpu;

/// It takes a run of the row through one step after another, so that no loop asks for a dtype.
template <class R, class Acc>
void finish_as(const Epilogue& last, int64_t row, int64_t column, int count, const Acc* acc) {
  constexpr int kRun = 512;
  const R row_scale = last.row_scale ? load_one(last.row_scale, last.row_scale.offset(row)) : 1;
  alignas(64) R values[kRun], others[kRun];
  for (; count > 0; count -= kRun, column += kRun, acc += kRun) {
    const int size = lesser(count, kRun);
    const int64_t place = last.out.offset(row, column);
    const auto update = [&](const auto& body) {
      for (int i = 0; i < size; i += kLanes<R>) store(values + i, body(load(values + i), i));
    };
    const auto add = [&](const Strided<1>& terms, int64_t offset) {
      read_row(terms, offset, size, others);
      update([&](Vec<R> value, int i) { return value + load(others + i); });
    };
    store(values + (size - 1) / kLanes<R> * kLanes<R>, Vec<R>{});
    for (int i = 0; i < size; ++i) values[i] = R(acc[i]) * row_scale;
    if (last.column_scale) {
      read_row(last.column_scale, last.column_scale.offset(column), size, others);
      update([&](Vec<R> value, int i) { return value * load(others + i); });
    }
    if (last.bias) add(last.bias, last.bias.offset(column));
    if (last.add) add(last.out.elements, place);
    if (last.activation != Activation::none) {
      update([&](Vec<R> value, int) {
        return math::VectorActivations<R>::activate(value, last.activation);
      });
    }
    write_row(last.out.elements, place, size, values);
  }
}

/// Writes `count` results of a row.
template <class Acc>
void finish(const Epilogue& last, int64_t row, int64_t column, int count, const Acc* acc) {
  if constexpr (std::is_integral_v<Acc>) {
    if (last.out.dtype() == DType::int32)
      return copy(acc, 1, last.out.at<int32_t>(row, column), 1, count);
    with_real_type(last.out.dtype(),
                   [&]<class R>(R) { finish_as<R>(last, row, column, count, acc); });
  } else {
    finish_as<Acc>(last, row, column, count, acc);
  }
}

/// Likewise from accumulators that are `pitch` apart.
template <int Most, class Acc>
void finish_gathered(const Epilogue& last, int64_t row, int64_t column, int count, const Acc* acc,
                     int pitch) {
  Acc own[Most];
  copy(acc, pitch, own, 1, count);
  finish(last, row, column, count, own);
}

/// Asking for more threads than this would not repay waking them.
POLYKERN_INLINE int threads_for_gemm(const Context& context, int64_t rows, int64_t columns,
                                     int64_t size_k) {
  return threads_for(context, lesser((rows + 4.0) * columns * size_k / 32, 1e15));
}

}  // namespace
}  // namespace polykern::gemm
