// Zeroing the results at steps that belong to no sequence.
#pragma once

#include "cpu/vector.h"
#include "runtime/parallel.h"
#include "runtime/sequences.h"

namespace polykern::cpu {
namespace {

/// Of a [rows, length, heads, size] tensor, wherever `is_padding(row, step)`.
template <class IsPadding>
void zero_padding(const Context& context, const Sequences& sequences, const Strided<4>& tensor,
                  int64_t heads, int64_t size, const IsPadding& is_padding) {
  if (!tensor) return;
  const int64_t length = sequences.length;
  const auto zero = [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = token / length, step = token % length;
      if (!is_padding(row, step)) continue;
      with_float_type(tensor.dtype, [&]<class T>(T) {
        for (int64_t head = 0; head < heads; ++head) {
          for (int64_t i = 0; i < size; i += kLanes<T>)
            store(tensor.at<T>(row, step, head, i), tensor.inner_stride(), lanes_for<T>(size - i),
                  Vec<T>{});
        }
      });
    }
  };
  parallel_ranges(context, sequences.rows * length, ceil_div(heads * size, 64), zero);
}

/// Outside `valid`, or after the last packed sequence.
[[maybe_unused]] void zero_padding(const Context& context, const Sequences& sequences,
                                   const Strided<4>& tensor, int64_t heads, int64_t size) {
  if (!sequences.packed() && !sequences.valid) return;
  zero_padding(context, sequences, tensor, heads, size, [&](int64_t row, int64_t step) {
    const Span used = sequences.used(row);
    return step < used.begin || step >= used.end;
  });
}

}  // namespace
}  // namespace polykern::cpu
