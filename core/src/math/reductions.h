// Reductions along rows of whole vectors, on the CPU.
#pragma once

#include "cpu/vector.h"

namespace polykern::cpu {
namespace {

template <class R>
POLYKERN_INLINE R dot(const R* a, const R* b, int size) {
  Vec<R> sum{};
  for (int i = 0; i < size; i += kLanes<R>) sum += load(a + i) * load(b + i);
  return sum_of_lanes(sum);
}

}  // namespace
}  // namespace polykern::cpu
