// Reductions along rows of whole vectors, on the CPU.
#pragma once

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

/// Of `term(i)`, the vector at each index. Long rows are summed in blocks, which keeps the error of
/// their rounding small.
template <class R, class Term>
POLYKERN_INLINE R sum_along(int size, const Term& term) {
  constexpr int kBlock = 256 * kLanes<R>;
  double total = 0;
  for (int first = 0; first < size; first += kBlock) {
    const int end = lesser(first + kBlock, size);
    Vec<R> parts[4] = {};  // Enough to hide the latency of an addition.
    int i = first;
    for (; i + 3 * kLanes<R> < end; i += 4 * kLanes<R>) {
      for (int part = 0; part < 4; ++part) parts[part] += term(i + part * kLanes<R>);
    }
    for (; i < end; i += kLanes<R>) parts[0] += term(i);
    const R block = sum_of_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
    if (size <= kBlock) return block;
    total += block;
  }
  return total;
}

template <class R>
POLYKERN_INLINE R sum(const R* a, int size) {
  return sum_along<R>(size, [&](int i) { return load(a + i); });
}

template <class R>
POLYKERN_INLINE R dot(const R* a, const R* b, int size) {
  return sum_along<R>(size, [&](int i) { return load(a + i) * load(b + i); });
}

}  // namespace
}  // namespace polykern::cpu
