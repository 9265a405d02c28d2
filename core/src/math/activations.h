// Activations and their derivatives, once for every back end. `Math` is `ScalarMath` on a GPU,
// where a value V is one float, and `VectorMath` on the CPU, where it is a vector of R.
#pragma once

#include <numbers>
#include <type_traits>

#include "polykern/activation.h"
#include "runtime/portable.h"

namespace polykern::math {

/// Calls `body` with the activation as a constant. It is the last of `Among` unless it is another.
template <Activation First, Activation... Among, class Body>
POLYKERN_KERNEL_INLINE void with_activation(Activation activation, const Body& body) {
  if constexpr (sizeof...(Among) > 0) {
    if (activation != First) return with_activation<Among...>(activation, body);
  }
  body(std::integral_constant<Activation, First>{});
}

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
      case Activation::gelu_tanh:
      case Activation::sigmoid:
        return with_slope(x, activation).value;
      case Activation::none:
        break;
    }
    return x;
  }

  POLYKERN_KERNEL_INLINE static WithSlope with_slope(V x, Activation activation) {
    const V one = V{} + R(1);
    switch (activation) {
      case Activation::relu:
        return {relu(x), x > R(0) ? one : V{}};
      case Activation::gelu: {
        constexpr R kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
        const V share = Math::normal_cdf(x);
        return {x * share, share + x * kPeak * Math::exp(x * x * R(-0.5))};
      }
      case Activation::silu: {
        const WithSlope share = sigmoid(x);
        return {x * share.value, share.value + x * share.slope};
      }
      case Activation::gelu_tanh: {
        // (1 + tanh(u)) / 2 is the sigmoid of 2u.
        constexpr R kRate = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715;
        const WithSlope share = sigmoid(x * kRate * (one + x * x * kCubic));
        const V rest = x * share.slope * kRate * (one + x * x * (3 * kCubic));
        return {x * share.value, share.slope == R(0) ? share.value : share.value + rest};
      }
      case Activation::sigmoid:
        return sigmoid(x);
      case Activation::none:
        break;
    }
    return {x, one};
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
