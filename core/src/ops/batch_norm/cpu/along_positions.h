// Vectors that run along one channel's positions. Where its runs are short, a group has several
// neighbouring channels, so that it still reads kilobytes at a time.
#pragma once

#include "ops/batch_norm/cpu/walk.h"

namespace polykern::batch_norm {
namespace {

template <class T, class Pass>
class AlongPositions : public Walk<T, Pass> {
  using R = Real<T>;
  using V = Vec<T>;
  using Cursor = typename Walk<T, Pass>::Cursor;
  static constexpr int kMostChannels = 32, kRun = 1024;

 public:
  explicit AlongPositions(const Pass& pass)
      : Walk<T, Pass>(pass, (1 << 15) / group_size_for(pass.layout)),
        group_size(group_size_for(pass.layout)) {}

  const int group_size;

  void sum(int64_t first, int channels, int64_t part, Sums* out) const {
    R pivots[kMostChannels];
    LaneSums<R, Pass::kBackward> sums[kMostChannels];
    for (int c = 0; c < channels; ++c)
      pivots[c] = this->pass.template pivot<R, Access>(first + c), sums[c] = {};
    const V places = lane_numbers<V>();
    const Steps ahead = prefetch_distance();

    for_each_channel_run(first, channels, part, [&](int c, const Cursor& run, int64_t count) {
      const V pivot = splat<V>(pivots[c]);
      const auto wide_pivot = Wide<R>::of(pivot);
      auto own = sums[c];
      for_each_vector(run, count, [&](const Cursor& at, Steps apart, int lanes, int seen) {
        (at + ahead).prefetch_inputs();
        V x = at.load_x(apart, lanes), grad = at.load_grad(apart, lanes);
        if (seen > 0 || lanes < kLanes<T>) {
          const auto counts = places >= R(seen) && places < R(lanes);
          x = counts ? x : pivot, grad = counts ? grad : V{};
        }
        own.add(x, wide_pivot, grad);
      });
      sums[c] = own;
    });
    for (int c = 0; c < channels; ++c) {
      out[c] = {};
      for (int lane = 0; lane < kLanes<T>; ++lane) out[c] += sums[c][lane];
    }
  }

  void apply(int64_t first, int channels, int64_t part, const LinearMap<R>* maps) const {
    const bool maps_x = this->pass.maps_x();
    const Steps ahead = prefetch_distance();
    for_each_channel_run(first, channels, part, [&](int c, const Cursor& run, int64_t count) {
      const VectorMap<R, Pass::kBackward> map{splat<V>(maps[c].centre), splat<V>(maps[c].by_x),
                                              splat<V>(maps[c].by_grad), splat<V>(maps[c].shift)};
      for_each_vector(run, count, [&](const Cursor& at, Steps apart, int lanes, int) {
        (at + ahead).prefetch_output();
        const V x = maps_x ? at.load_x(apart, lanes) : V{};
        store(at.out, apart.out, lanes, map(x, at.load_grad(apart, lanes)));
      });
    });
  }

 private:
  static int group_size_for(const Layout& layout) {
    return lesser<int64_t>(ceil_div(kRun, greater<int64_t>(layout.sizes[0], 1)), kMostChannels);
  }

  /// To the next run, or along a long one.
  Steps prefetch_distance() const {
    return this->layout.sizes[0] <= 4 * kRun ? this->next_along(1) : this->next_along(0) * kRun;
  }

  template <class Body>
  POLYKERN_INLINE void for_each_channel_run(int64_t first, int channels, int64_t part,
                                            const Body& body) const {
    const Steps next = this->next_channel();
    this->for_each_run(first, part, [&](const Cursor& run, int64_t count) {
      for (int c = 0; c < channels; ++c) body(c, run + next * c, count);
    });
  }

  /// Calls `body(cursor, steps, lanes, seen)` for each vector of a run. The last one of a
  /// contiguous run is a whole vector too, whose first `seen` lanes repeat the one before.
  template <class Body>
  POLYKERN_INLINE void for_each_vector(const Cursor& run, int64_t count, const Body& body) const {
    constexpr int kWhole = kLanes<T>;
    const Steps apart = this->next_along(0);
    if (count < kWhole || !this->all_take(apart, 1)) {
      for (int64_t i = 0; i < count; i += kWhole)
        body(run + apart * i, apart, lanes_for<T>(count - i), 0);
      return;
    }
    int64_t i = 0;
    for (; i + kWhole <= count; i += kWhole) body(run + kContiguous * i, kContiguous, kWhole, 0);
    if (i < count)
      body(run + kContiguous * (count - kWhole), kContiguous, kWhole, i + kWhole - count);
  }
};

}  // namespace
}  // namespace polykern::batch_norm
