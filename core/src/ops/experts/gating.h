// The gated activation between an expert's two products, for every back end.
#pragma once

#include "math/activations.h"
#include "ops/experts/kernels.h"

namespace polykern::experts {

template <class Math>
class Gating {
  using V = typename Math::V;
  using R = typename Math::R;

 public:
  POLYKERN_KERNEL_INLINE explicit Gating(const Gate& gate)
      : activation_(gate.activation),
        alpha_(gate.alpha),
        inverse_alpha_(1 / alpha_),
        up_offset_(gate.up_offset),
        limit_(gate.limit) {}

  /// Moves values that are past the limit to twice it. Rounding them for the backward pass then
  /// can't change which ones have a gradient.
  POLYKERN_KERNEL_INLINE void mark(V& gate, V& up) const {
    const V far = V{} + 2 * limit_;
    gate = gate > limit_ ? far : gate;
    up = up > limit_ ? far : up < -limit_ ? -far : up;
  }

  struct Hidden {
    V value, by_gate, by_up;
  };

  /// Of marked values.
  POLYKERN_KERNEL_INLINE Hidden operator()(V gate, V up) const {
    const V limit = V{} + limit_;
    const R marked = R(1.5) * limit_;
    const auto active =
        math::Activations<Math>::with_slope((gate > limit ? limit : gate) * alpha_, activation_);
    const V share = active.value * inverse_alpha_;
    const V factor = (up > limit ? limit : up < -limit ? -limit : up) + up_offset_;
    return {share * factor, gate > marked ? V{} : active.slope * factor,
            Math::abs(up) > marked ? V{} : share};
  }

 private:
  Activation activation_;
  R alpha_, inverse_alpha_, up_offset_, limit_;
};

}  // namespace polykern::experts
