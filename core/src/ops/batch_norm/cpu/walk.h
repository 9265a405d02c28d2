// What both ways of filling vectors share: the walk over positions, and the arithmetic of a vector.
#pragma once

#include <utility>

#include "cpu/vector.h"
#include "ops/batch_norm/kernels.h"

namespace polykern::batch_norm {
namespace {

using namespace cpu;

/// A vector's lanes as float64, which takes two vectors for float32.
template <class R>
struct Wide {
  static constexpr int kHalves = sizeof(double) / sizeof(R);
  Vec<double> halves[kHalves];

  /// By halves, since GCC leaves copies of a vector of twice the size on the stack.
  POLYKERN_INLINE static Wide of(Vec<R> value) {
    const auto half = [&]<int... Lane>(int first, std::integer_sequence<int, Lane...>) {
      return Vec<double>{value[first + Lane]...};
    };
    Wide wide;
    for (int i = 0; i < kHalves; ++i)
      wide.halves[i] = half(i * kLanes<double>, std::make_integer_sequence<int, kLanes<double>>{});
    return wide;
  }
  double operator[](int lane) const { return halves[lane / kLanes<double>][lane % kLanes<double>]; }
};

template <class R, bool IsBackward>
struct LaneSums {
  Wide<R> first, second;

  POLYKERN_INLINE void add(Vec<R> x, const Wide<R>& pivot, Vec<R> grad) {
    const auto wide_x = Wide<R>::of(x), wide_grad = Wide<R>::of(grad);
    for (int i = 0; i < Wide<R>::kHalves; ++i) {
      const Vec<double> distance = wide_x.halves[i] - pivot.halves[i];
      const Vec<double> term = IsBackward ? wide_grad.halves[i] : distance;
      first.halves[i] += term;
      second.halves[i] += term * distance;
    }
  }
  Sums operator[](int lane) const { return {first[lane], second[lane]}; }
};

template <class R, bool IsBackward>
struct VectorMap {
  using V = Vec<R>;
  V centre, by_x, by_grad, shift;

  POLYKERN_INLINE V operator()(V x, V grad) const {
    return (x - centre) * by_x + (IsBackward ? grad * by_grad + shift : shift);
  }
};

/// A distance in each tensor, in elements.
struct Steps {
  int64_t x, grad, out;

  POLYKERN_INLINE Steps operator*(int64_t times) const {
    return {x * times, grad * times, out * times};
  }
};

constexpr Steps kContiguous{1, 1, 1};

/// A place in each tensor.
template <class T, bool IsBackward>
struct Cursor {
  T *x, *grad, *out;

  POLYKERN_INLINE Cursor operator+(const Steps& steps) const {
    return {x + steps.x, grad + steps.grad, out + steps.out};
  }
  POLYKERN_INLINE Vec<T> load_x(const Steps& apart, int lanes) const {
    return load(x, apart.x, lanes);
  }
  POLYKERN_INLINE Vec<T> load_grad(const Steps& apart, int lanes) const {
    return IsBackward ? load(grad, apart.grad, lanes) : Vec<T>{};
  }
  POLYKERN_INLINE void prefetch_inputs() const {
    __builtin_prefetch(x, 0, 2);
    if (IsBackward) __builtin_prefetch(grad, 0, 2);
  }
  POLYKERN_INLINE void prefetch_output() const { __builtin_prefetch(out, 0, 2); }
};

/// Cuts the positions into parts, by the shape alone. A power of two shares out evenly.
template <class T, class Pass>
struct Walk {
  using Cursor = batch_norm::Cursor<T, Pass::kBackward>;

  const Pass& pass;
  const Layout& layout;
  int64_t parts = layout.positions > 0;

  Walk(const Pass& pass, int64_t part_positions) : pass(pass), layout(pass.layout) {
    while (parts < 128 && parts * part_positions < layout.positions) parts *= 2;
  }

  POLYKERN_INLINE Steps next_channel() const {
    return {layout.x.channel_stride, layout.grad.channel_stride, layout.out.channel_stride};
  }
  POLYKERN_INLINE Steps next_along(int axis) const {
    return {layout.x.strides[axis], layout.grad.strides[axis], layout.out.strides[axis]};
  }
  /// Whether each tensor that is present takes `step`.
  POLYKERN_INLINE bool all_take(const Steps& steps, int64_t step) const {
    return steps.x == step && (!Pass::kBackward || steps.grad == step) &&
           (!layout.out.data || steps.out == step);
  }

  /// Calls `body(cursor, count)` for each run of the part along the innermost axis.
  template <class Body>
  POLYKERN_INLINE void for_each_run(int64_t channel, int64_t part, const Body& body) const {
    const auto start = [&](const Layout::Tensor& tensor) {
      return static_cast<T*>(tensor.data ? tensor.data : layout.x.data);  // Null takes no offset.
    };
    const Cursor origin{start(layout.x), start(layout.grad), start(layout.out)};
    const int64_t end = layout.positions * (part + 1) / parts;
    for (int64_t position = layout.positions * part / parts; position < end;) {
      Cursor cursor = origin + next_channel() * channel;
      int64_t rest = position;
      for (int axis = 0; axis < layout.axes; rest /= layout.sizes[axis++])
        cursor = cursor + next_along(axis) * (rest % layout.sizes[axis]);
      const int64_t count = lesser(layout.sizes[0] - position % layout.sizes[0], end - position);
      body(cursor, count);
      position += count;
    }
  }
};

}  // namespace
}  // namespace polykern::batch_norm
