// Activations and their derivatives, once for every back end. `Math` is `ScalarMath` on a GPU,
// where a value V is one float, and `VectorMath` on the CPU, where it is a vector of R.
#pragma once

#include "polykern/activation.h"
#include "runtime/portable.h"

namespace polykern::math {

template <class Math>
struct Activations {
  using V = typename Math::V;
  using R = typename Math::R;

  struct WithSlope {
    V value, slope;
  };

  /// Both tails keep their relative precision.
  POLYKERN_KERNEL_INLINE static WithSlope sigmoid(V x) {
    const V small = Math::exp(-Math::abs(x)), upper = Math::reciprocal(R(1) + small);
    const V lower = small * upper;
    return {x < R(0) ? lower : upper, lower * upper};
  }

  /// It keeps NaN.
  POLYKERN_KERNEL_INLINE static V relu(V x) { return x < R(0) ? V{} : x; }
  POLYKERN_KERNEL_INLINE static V gelu(V x) { return x * Math::normal_cdf(x); }
  POLYKERN_KERNEL_INLINE static V silu(V x) { return x * sigmoid(x).value; }

  POLYKERN_KERNEL_INLINE static V activate(V x, Activation activation) {
    switch (activation) {
      case Activation::relu:
        return relu(x);
      case Activation::gelu:
        return gelu(x);
      case Activation::silu:
        return silu(x);
      case Activation::none:
        break;
    }
    return x;
  }

  /// log(1 + e) is 2 atanh(e / (2 + e)), which keeps the precision of a tiny e.
  POLYKERN_KERNEL_INLINE static V softplus(V z) {
    const V small = Math::exp(-Math::abs(z)), ratio = small * Math::reciprocal(R(2) + small);
    return (z > R(0) ? z : V{}) + ratio * atanh_series<1>(ratio * ratio);
  }

 private:
  template <int Power>
  POLYKERN_KERNEL_INLINE static V atanh_series(V square) {
    if constexpr (Power == (sizeof(R) == 8 ? 31 : 11)) {
      return V{} + R(2) / Power;
    } else {
      return atanh_series<Power + 2>(square) * square + R(2) / Power;
    }
  }
};

}  // namespace polykern::math
