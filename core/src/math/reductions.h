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
    Vec<R> even{}, odd{};
    int i = first;
    for (; i + kLanes<R> < end; i += 2 * kLanes<R>) even += term(i), odd += term(i + kLanes<R>);
    if (i < end) even += term(i);
    if (size <= kBlock) return sum_of_lanes(even + odd);
    total += sum_of_lanes(even + odd);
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
