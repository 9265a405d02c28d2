// Vectors that run across channels. A group is a slab of them, and a row is that slab at one
// position. Few contiguous channels make a row of several positions, so that vectors are full.
#pragma once

#include "ops/batch_norm/cpu/walk.h"

namespace polykern::batch_norm {
namespace {

template <class T, class Pass>
class AcrossChannels : public Walk<T, Pass> {
  using R = Real<T>;
  using V = Vec<T>;
  using Cursor = typename Walk<T, Pass>::Cursor;
  static constexpr int kColumns = 1024, kVectors = kColumns / kLanes<T>;
  /// They share each load and store of a column's sums.
  static constexpr int kSummedRows = 4;

 public:
  static constexpr int group_size = kColumns;

  explicit AcrossChannels(const Pass& pass)
      : Walk<T, Pass>(pass, greater<int64_t>(128, (1 << 16) / pass.layout.channels)),
        row_positions_(positions_in_row()) {}

  void sum(int64_t first, int channels, int64_t part, Sums* out) const {
    const int columns = channels * row_positions_, vectors = ceil_div(columns, kLanes<T>);
    R each[kColumns];
    fill(each, channels, [&](int c) { return this->pass.template pivot<R, Access>(first + c); });
    Wide<R> pivots[kVectors];
    LaneSums<R, Pass::kBackward> sums[kVectors];
    for (int i = 0; i < vectors; ++i)
      pivots[i] = Wide<R>::of(load(each + i * kLanes<T>)), sums[i] = {};

    for_each_column<kSummedRows>(
        first, channels, part, [&](size_t i, int lanes, const auto& for_each_row) {
          const Wide<R> pivot = pivots[i];
          auto own = sums[i];
          for_each_row([&](const Cursor& at, Steps apart, const Cursor& later) {
            later.prefetch_inputs();
            V x = at.load_x(apart, lanes);
            if (lanes < kLanes<T>)
              x = lane_numbers<V>() < R(lanes) ? x : load(each + i * kLanes<T>);
            own.add(x, pivot, at.load_grad(apart, lanes));
          });
          sums[i] = own;
        });
    for (int c = 0; c < channels; ++c) {
      out[c] = {};
      for (unsigned column = c; column < unsigned(columns); column += channels)
        out[c] += sums[column / kLanes<T>][column % kLanes<T>];
    }
  }

  void apply(int64_t first, int channels, int64_t part, const LinearMap<R>* maps) const {
    R centre[kColumns], by_x[kColumns], by_grad[kColumns], shift[kColumns];
    fill(centre, channels, [&](int c) { return maps[c].centre; });
    fill(by_x, channels, [&](int c) { return maps[c].by_x; });
    fill(by_grad, channels, [&](int c) { return maps[c].by_grad; });
    fill(shift, channels, [&](int c) { return maps[c].shift; });
    const bool maps_x = this->pass.maps_x();

    for_each_column<1>(first, channels, part, [&](size_t i, int lanes, const auto& for_each_row) {
      const size_t column = i * kLanes<T>;
      const VectorMap<R, Pass::kBackward> map{load(centre + column), load(by_x + column),
                                              load(by_grad + column), load(shift + column)};
      for_each_row([&](const Cursor& at, Steps apart, const Cursor& later) {
        later.prefetch_inputs(), later.prefetch_output();
        const V x = maps_x ? at.load_x(apart, lanes) : V{};
        store(at.out, apart.out, lanes, map(x, at.load_grad(apart, lanes)));
      });
    });
  }

 private:
  int positions_in_row() const {
    const int64_t channels = this->layout.channels;
    if (!this->all_take(this->next_channel(), 1) || !this->all_take(this->next_along(0), channels))
      return 1;
    const int64_t most = lesser(kColumns / channels, this->layout.sizes[0] / kSummedRows);
    const auto is_full = [](int64_t columns) { return columns >= 256 && columns % kLanes<T> == 0; };
    int positions = 1;
    while (2 * positions <= most && !is_full(channels * positions)) positions *= 2;
    return positions;
  }

  /// Gives each column of a row its channel's value, and the rest of the last vector zeros.
  template <class Value>
  POLYKERN_INLINE void fill(R (&row)[kColumns], int channels, const Value& value) const {
    const int columns = channels * row_positions_;
    store(row + (columns - 1) / kLanes<T> * kLanes<T>, V{});
    for (int c = 0; c < channels; ++c) row[c] = value(c);
    for (int done = channels; done < columns; done *= 2)
      std::memcpy(row + done, row, done * sizeof(R));
  }

  /// Takes `Rows` rows at a time through the part, and the last ones singly.
  template <int Rows, class Body>
  POLYKERN_INLINE void for_each_column(int64_t first, int channels, int64_t part,
                                       const Body& body) const {
    const Steps next = this->next_along(0);
    const int at_once = Rows * row_positions_;
    this->for_each_run(first, part, [&](Cursor top, int64_t count) {
      for (; Rows > 1 && count >= at_once; count -= at_once, top = top + next * at_once)
        visit_rows<Rows>(top, row_positions_ * channels, body);
      for (; count > 0; count -= row_positions_, top = top + next * row_positions_)
        visit_rows<1>(top, lesser<int64_t>(count, row_positions_) * channels, body);
    });
  }

  /// Calls `body(index, lanes, for_each_row)` for each vector of the top row. `for_each_row` gives
  /// that vector's place in each row, its steps, and the place to prefetch.
  template <int Rows, class Body>
  POLYKERN_INLINE void visit_rows(const Cursor& top, size_t columns, const Body& body) const {
    const Steps next_row = this->next_along(0) * row_positions_, ahead = next_row * kSummedRows;
    // Rows that lie end to end are prefetched in the order of their addresses.
    const bool dense = next_row.x == int64_t(columns);
    const Steps by_row = dense ? kContiguous * kLanes<T> : next_row;
    const Steps by_column = this->next_channel() * (dense ? Rows : 1);
    const auto visit = [&](size_t i, int lanes, Steps apart) __attribute__((always_inline)) {
      body(i / kLanes<T>, lanes, [&](const auto& each) __attribute__((always_inline)) {
        for (int row = 0; row < Rows; ++row) {
          const Cursor at = top + next_row * row + apart * i;
          each(at, apart, top + ahead + by_row * row + (Rows > 1 ? by_column : apart) * i);
        }
      });
    };
    const Steps apart = this->next_channel();
    size_t i = 0;
    if (this->all_take(apart, 1)) {
      for (; i + kLanes<T> <= columns; i += kLanes<T>) visit(i, kLanes<T>, kContiguous);
    }
    for (; i < columns; i += kLanes<T>) visit(i, lanes_for<T>(columns - i), apart);
  }

  const int row_positions_;
};

}  // namespace
}  // namespace polykern::batch_norm
