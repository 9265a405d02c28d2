// Top-k on the CPU, by insertion. One comparison rules out a whole vector that can't get in.
#pragma once

#include <limits>

#include "cpu/vector.h"
#include "polykern/ops/moe.h"

namespace polykern::moe {
namespace {

/// Integers that sort as the scores do, with -0 equal to 0 and NaN below everything.
template <class V>
POLYKERN_INLINE cpu::BitsOf<V> sort_keys(V scores) {
  using Bits = cpu::BitsOf<V>;
  using Key = cpu::LaneOf<Bits>;
  const Bits bits = Bits(scores), size = bits & std::numeric_limits<Key>::max();
  return scores == scores ? (bits < 0 ? -size : size) : Bits{} + std::numeric_limits<Key>::min();
}

/// Writes the places of the k best of `count` scores, best first and with ties in their order.
/// `scores_at(first, lanes)` gives a vector of them.
template <class R, class ScoresAt>
POLYKERN_INLINE void top_k(int count, int k, int32_t* places, const ScoresAt& scores_at) {
  using Keys = cpu::BitsOf<cpu::Vec<R>>;
  cpu::LaneOf<Keys> best[kMoeMaxExperts];
  int held = 0;
  for (int first = 0; first < count; first += cpu::kLanes<R>) {
    const int lanes = cpu::lanes_for<R>(count - first);
    const Keys keys = sort_keys(scores_at(first, lanes));
    uint32_t hopeful = (1u << lanes) - 1;
    if (held == k) hopeful &= cpu::lane_mask(keys > best[held - 1]);
    for (; hopeful; hopeful &= hopeful - 1) {
      const int lane = __builtin_ctz(hopeful);
      if (held == k && keys[lane] <= best[held - 1]) continue;
      int place = held < k ? held++ : held - 1;
      for (; place > 0 && best[place - 1] < keys[lane]; --place) {
        best[place] = best[place - 1];
        places[place] = places[place - 1];
      }
      best[place] = keys[lane];
      places[place] = first + lane;
    }
  }
}

}  // namespace
}  // namespace polykern::moe
