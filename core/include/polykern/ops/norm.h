#pragma once

#include "polykern/activation.h"
#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Norms are over the last axis, of D channels.
struct NormTensors {
  Input x;                 ///< [...,D].
  OptionalInput weight;    ///< [D].
  OptionalInput residual;  ///< Shaped like x, in its dtype or float32.
  Output y;                ///< Like x.
  OptionalOutput total;    ///< x + residual, like residual. This is then what is normalised.
};

struct NormGradients {
  OptionalInput x, total;  ///< It reads `total` if that is given, and otherwise x.
  OptionalInput weight;
  Input grad_y;
  OptionalInput grad_total;
  Output grad_x;  ///< Like grad_y.
  /// The same gradient in total's dtype. It is made only if that differs from x's.
  OptionalOutput grad_residual;
  OptionalOutput grad_weight;
};

struct RmsNormOptions {
  OptionalInput gate;  ///< Like y, which is multiplied by its activation.
  double eps = 1e-6;
  double offset = 0;  ///< The scale is offset + weight, or 1 without a weight.
  int64_t gate_activation = int64_t(Activation::silu);  ///< Or sigmoid.
};

struct LayerNormOptions {
  OptionalInput bias;  ///< [D].
  double eps = 1e-5;
};

struct RmsNorm : NormTensors, RmsNormOptions {
  using Backward = struct RmsNormBackward;

  POLYKERN_OPERATOR("rms_norm", x, weight, residual, gate, eps, offset, gate_activation, y, total)
};

struct RmsNormBackward : NormGradients, RmsNormOptions {
  OptionalOutput grad_gate;

  POLYKERN_OPERATOR("rms_norm_backward", x, total, weight, gate, eps, offset, gate_activation,
                    grad_y, grad_total, grad_x, grad_residual, grad_weight, grad_gate)
};

struct LayerNorm : NormTensors, LayerNormOptions {
  using Backward = struct LayerNormBackward;

  POLYKERN_OPERATOR("layer_norm", x, weight, bias, residual, eps, y, total)
};

struct LayerNormBackward : NormGradients, LayerNormOptions {
  OptionalOutput grad_bias;

  POLYKERN_OPERATOR("layer_norm_backward", x, total, weight, bias, eps, grad_y, grad_total, grad_x,
                    grad_residual, grad_weight, grad_bias)
};

}  // namespace POLYKERN_PUBLIC polykern
