// The gates and norms of KDA, once for every back end, over a `Math` as in math/activations.h.
#pragma once

#include <limits>
#include <type_traits>

#include "math/activations.h"
#include "polykern/ops/kda.h"

namespace polykern::kda {

/// Added to the sum of squares in the L2 norm.
inline constexpr double kNormEpsilon = 1e-6;

/// Calls `body` with the gate as a constant.
template <class Body>
POLYKERN_KERNEL_INLINE void with_gate(KdaGate gate, const Body& body) {
  if (gate == kKdaGateLog) return body(std::integral_constant<KdaGate, kKdaGateLog>{});
  if (gate == kKdaGateSigmoid) return body(std::integral_constant<KdaGate, kKdaGateSigmoid>{});
  body(std::integral_constant<KdaGate, kKdaGateSoftplus>{});
}

template <class Math>
struct Formulas : math::Activations<Math> {
  using V = typename Math::V;
  using R = typename Math::R;
  using Sigmoid = typename math::Activations<Math>::WithSlope;
  using math::Activations<Math>::sigmoid, math::Activations<Math>::softplus;

  /// A log decay, and its derivatives by z and by A_log.
  struct Gated {
    V log_decay, by_input, by_log_rate;
  };

  template <KdaGate Gate>
  POLYKERN_KERNEL_INLINE static Gated gate(V z, R rate, R lower_bound) {
    if constexpr (Gate == kKdaGateLog) {
      return {z, V{} + R(1), V{}};
    } else if constexpr (Gate == kKdaGateSigmoid) {
      const Sigmoid share = sigmoid(rate * z);
      const V slope = share.slope * (lower_bound * rate);
      return {share.value * lower_bound, slope, slope == R(0) ? V{} : slope * z};
    } else {
      const V log_decay = softplus(z) * -rate;
      // Nothing passes a gate of -inf, so its gradient is 0 and must not become 0 * inf.
      const V finite = log_decay < std::numeric_limits<R>::lowest() ? V{} : log_decay;
      return {log_decay, sigmoid(z).value * -rate, finite};
    }
  }

  /// exp(g), for a decay that a state is multiplied by at step or chunk number `step`. Near 1, one
  /// rounding error would compound over a long memory, so there the rounding is dithered.
  POLYKERN_KERNEL_INLINE static V lasting_decay(V g, uint32_t step) {
    if constexpr (sizeof(R) == 8) {
      return Math::exp(g);
    } else {
      // Multiples of the golden ratio spread evenly over one unit in the last place.
      const R dither = static_cast<int32_t>(step * 0x9e3779b9u) * 0x1p-56f;
      const V series = R(1) + g * (R(1) / 2 + g * (R(1) / 6 + g * (R(1) / 24)));
      return Math::abs(g) < R(1) / 32 ? R(1) + (g * series + dither) : Math::exp(g);
    }
  }
};

}  // namespace polykern::kda
