// Reductions along rows of whole vectors, on the CPU.
#pragma once

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

template <class T, int Count>
struct Several {
  T each[Count];
};

/// `terms(i)` gives a vector for each of the sums, at each index. Long rows are summed in blocks,
/// which keeps the error of their rounding small.
template <class R, int Count, class Terms>
POLYKERN_INLINE Several<R, Count> sums_along(int size, const Terms& terms) {
  constexpr int kBlock = 256 * kLanes<R>;
  double totals[Count] = {};
  Several<R, Count> sums = {};
  for (int first = 0; first < size; first += kBlock) {
    const int end = lesser(first + kBlock, size);
    Vec<R> parts[Count][4] = {};  // Enough to hide the latency of an addition.
    const auto add = [&](int part, int i) __attribute__((always_inline)) {
      const Several<Vec<R>, Count> added = terms(i);
      for (int n = 0; n < Count; ++n) parts[n][part] += added.each[n];
    };
    int i = first;
    for (; i + 3 * kLanes<R> < end; i += 4 * kLanes<R>) {
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) add(part, i + part * kLanes<R>);
    }
    for (; i < end; i += kLanes<R>) add(0, i);
    for (int n = 0; n < Count; ++n)
      sums.each[n] = sum_of_lanes((parts[n][0] + parts[n][1]) + (parts[n][2] + parts[n][3]));
    if (size <= kBlock) return sums;
    for (int n = 0; n < Count; ++n) totals[n] += sums.each[n];
  }
  for (int n = 0; n < Count; ++n) sums.each[n] = totals[n];
  return sums;
}

template <class R, class Term>
POLYKERN_INLINE R sum_along(int size, const Term& term) {
  return sums_along<R, 1>(size, [&](int i) { return Several<Vec<R>, 1>{term(i)}; }).each[0];
}

template <class R>
POLYKERN_INLINE R dot(const R* a, const R* b, int size) {
  return sum_along<R>(size, [&](int i) { return load(a + i) * load(b + i); });
}

}  // namespace
}  // namespace polykern::cpu
