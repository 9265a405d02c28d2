// The epilogue on the CPU.
#pragma once

#include "cpu/rows.h"
#include "gemm/gemm.h"
#include "math/vector_math.h"

namespace polykern::gemm {
namespace {

using namespace cpu;

template <class R, class Acc>
void finish_as(const Epilogue& last, int64_t row, int64_t column, int count, const Acc* acc) {
  const R row_scale = last.row_scale ? load_one(last.row_scale, last.row_scale.offset(row)) : 1;
  for (int i = 0; i < count; i += kLanes<R>) {
    const int lanes = lanes_for<R>(count - i);
    typename VectorOf<Acc, kLanes<R>>::type own = {};
    lanes == kLanes<R> ? std::memcpy(&own, acc + i, sizeof own)
                       : std::memcpy(&own, acc + i, lanes * sizeof(Acc));
    Vec<R> value = __builtin_convertvector(own, Vec<R>) * row_scale;
    if (last.column_scale)
      value *= load_any<R>(last.column_scale, last.column_scale.offset(column + i), lanes);
    if (last.bias) value += load_any<R>(last.bias, last.bias.offset(column + i), lanes);
    if (last.add) value += load_any<R>(last.out.elements, last.out.offset(row, column + i), lanes);
    store_any(last.out.elements, last.out.offset(row, column + i), lanes,
              math::VectorActivations<R>::activate(value, last.activation));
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
