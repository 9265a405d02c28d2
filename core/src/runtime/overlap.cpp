#include "runtime/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace polykern {
namespace {

/// The byte offsets `step * i`, for i from 0 to `last`, that several axes add up; largest first.
class Steps {
 public:
  void add_axes(const TensorView& view) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] < 2) continue;
      const Term term{std::abs(view.strides[axis]) * size_of(view.dtype), view.shape[axis] - 1};
      int place = count_++;
      for (; place > 0 && terms_[place - 1].step < term.step; --place) {
        terms_[place] = terms_[place - 1];
      }
      terms_[place] = term;
    }
  }

  /// Whether each axis steps clear of everything that the smaller ones cover.
  bool nested() const {
    for (int i = 0; i < count_; ++i) {
      if (terms_[i].step <= reach(i + 1)) return false;
    }
    return true;
  }

  /// Whether some sum lies in [low, high]. Says yes when the search takes too long.
  bool may_hit(int64_t low, int64_t high, int first = 0) {
    if (high < 0 || low > reach(first)) return false;
    if (first >= count_ || terms_[first].step == 0 || --budget_ < 0) return true;
    auto [step, last] = terms_[first];
    for (++first; first < count_ && terms_[first].step == step; ++first) last += terms_[first].last;
    const int64_t least = std::max<int64_t>(0, (low - reach(first) + step - 1) / step);
    for (int64_t i = least; i <= std::min(last, high / step); ++i) {
      if (may_hit(low - i * step, high - i * step, first)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t step, last;
  };

  int64_t reach(int first) const {
    int64_t sum = 0;
    for (int i = first; i < count_; ++i) sum += terms_[i].step * terms_[i].last;
    return sum;
  }

  Term terms_[2 * TensorView::kMaxRank] = {};
  int count_ = 0;
  int budget_ = 1 << 16;
};

}  // namespace

Extent extent_of(const TensorView& view) {
  if (view.elements() == 0) return {0, 0};
  const auto origin = reinterpret_cast<intptr_t>(view.data);
  Extent extent{origin, origin + size_of(view.dtype)};
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool may_overlap_itself(const TensorView& view) {
  if (is_contiguous(view)) return false;
  Steps steps;
  steps.add_axes(view);
  return !steps.nested();
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  // Counting up from a's first byte and down from b's last puts both on one side of the equation.
  Steps steps;
  steps.add_axes(a);
  steps.add_axes(b);
  const int64_t distance = extent_of(b).end - 1 - extent_of(a).begin;
  return steps.may_hit(distance - (size_of(a.dtype) - 1) - (size_of(b.dtype) - 1), distance);
}

bool same_elements(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.rank == b.rank && a.dtype == b.dtype &&
         std::equal(a.shape, a.shape + a.rank, b.shape) &&
         std::equal(a.strides, a.strides + a.rank, b.strides);
}

bool is_contiguous(const TensorView& view) {
  if (view.elements() == 0) return true;
  int64_t expected = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.shape[axis];
  }
  return true;
}

}  // namespace polykern
