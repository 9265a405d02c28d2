// Products with a stack of matrices, one for each expert. A stack is [E,N,K] with any strides. It
// has x's dtype, or comes with a scale and is then E of `QuantizedWeight`, with no gradient.
#pragma once

#include <optional>

#include "polykern/activation.h"
#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Rows offsets[e] to offsets[e + 1] of y are those of x times the transpose of weights[e]. Later
/// rows are zero.
struct GroupedMatmulInputs {
  Input x;                        ///< [R,K].
  Input weights;                  ///< [E,N,K].
  Input offsets;                  ///< [E+1], from 0 on.
  OptionalInput scale;            ///< [E,N] or [E,N,groups], in float32.
  bool weights_need_grad = true;  ///< For the backward pass.
};

struct GroupedMatmul : GroupedMatmulInputs {
  using Backward = struct GroupedMatmulBackward;

  Output y;  ///< [R,N].

  POLYKERN_OPERATOR("grouped_matmul", x, weights, offsets, scale, weights_need_grad, y)
};

struct GroupedMatmulBackward : GroupedMatmulInputs {
  Input grad_y;
  Output grad_x;
  OptionalOutput grad_weights;

  POLYKERN_OPERATOR("grouped_matmul_backward", x, weights, offsets, scale, grad_y,
                    weights_need_grad, grad_x, grad_weights)
};

/// Each token's weighted sum of the gated MLPs that it chose. Between the two products,
///
///   hidden = activation(alpha * gate) / alpha * (up + up_offset),
///
/// where gate is first cut to at most `limit`, and up to within `limit` of 0.
struct MoeExpertsInputs {
  Input x;                                  ///< [S,D].
  Input experts;                            ///< [S,k], with -1 for none.
  Input weights;                            ///< [S,k].
  Input gate_up;                            ///< [E,2F,D], with the gates first.
  Input down;                               ///< [E,D,F].
  OptionalInput gate_up_bias, down_bias;    ///< [E,2F] and [E,D].
  OptionalInput gate_up_scale, down_scale;  ///< For quantised stacks.
  int64_t activation = int64_t(Activation::silu);
  bool interleaved = false;  ///< Gates and ups alternate instead.
  double alpha = 1, up_offset = 0;
  std::optional<double> limit;
  bool gate_up_needs_grad = true, down_needs_grad = true;  ///< For the backward pass.
};

struct MoeExperts : MoeExpertsInputs {
  using Backward = struct MoeExpertsBackward;

  bool for_backward = true;
  Output out;                    ///< [S,D].
  OptionalOutput preactivation;  ///< [S,k,2F], made if `for_backward`, and only for that.

  POLYKERN_OPERATOR("moe_experts", x, experts, weights, gate_up, down, gate_up_bias, down_bias,
                    gate_up_scale, down_scale, activation, interleaved, alpha, up_offset, limit,
                    gate_up_needs_grad, down_needs_grad, for_backward, out, preactivation)
};

struct MoeExpertsBackward : MoeExpertsInputs {
  OptionalInput preactivation;  ///< Without it, the first product is done again.
  Input grad_out;
  Output grad_x, grad_weights;
  OptionalOutput grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias;

  POLYKERN_OPERATOR("moe_experts_backward", x, experts, weights, gate_up, down, gate_up_bias,
                    down_bias, gate_up_scale, down_scale, activation, interleaved, alpha, up_offset,
                    limit, preactivation, grad_out, gate_up_needs_grad, down_needs_grad, grad_x,
                    grad_weights, grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias)
};

}  // namespace POLYKERN_PUBLIC polykern
