#pragma once

#include "cpu/vector.h"
#include "runtime/parallel.h"
#include "runtime/sequences.h"

namespace polykern::cpu {
namespace {

/// Zeroes the steps of a [rows, length, width] tensor that belong to no sequence.
template <class T>
void zero_padding(const Context& context, const Sequences& sequences, const Strided<3>& tensor,
                  int64_t width) {
  if (!sequences.packed() && !sequences.valid) return;
  const int64_t length = sequences.length, stride = tensor.inner_stride();
  parallel_ranges(context, sequences.rows * length, width / 4, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = token / length, step = token % length;
      const Span used = sequences.packed() ? Span{0, sequences.offsets.integer(sequences.count)}
                                           : sequences.span(row);
      if (used.begin <= step && step < used.end) continue;
      for (int64_t column = 0; column < width; column += kLanes<T>) {
        store(tensor.at<T>(row, step, column), stride, lanes_for<T>(width - column), Vec<T>{});
      }
    }
  });
}

}  // namespace
}  // namespace polykern::cpu
