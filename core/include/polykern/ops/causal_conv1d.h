#pragma once

#include "polykern/activation.h"
#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

inline constexpr int kCausalConv1dMaxWidth = 8;

/// y[t] = activation(bias + the sum over j of weight[j] * x[t - (W-1) + j]), for each channel. A
/// state is [N,W-1,C] in x's dtype, and holds each sequence's last inputs.
struct CausalConv1dInputs {
  Input x;                   ///< [B,T,C], or [total,C] with cu_seqlens.
  Input weight;              ///< [C,W].
  OptionalInput bias;        ///< [C].
  OptionalInput cu_seqlens;  ///< [N+1].
  int64_t activation = 0;    ///< `Activation::none` or `Activation::silu`.
};

struct CausalConv1dSequences : CausalConv1dInputs {
  OptionalInput initial_state;
  OptionalInput valid;  ///< [B,2]: the first step and the end of each padded row.
};

struct CausalConv1d : CausalConv1dSequences {
  using Backward = struct CausalConv1dBackward;

  Output y;  ///< Like x.
  OptionalOutput final_state;

  POLYKERN_OPERATOR("causal_conv1d", x, weight, bias, cu_seqlens, activation, initial_state, valid,
                    y, final_state)
};

struct CausalConv1dDecode : CausalConv1dInputs {
  Output state;                 ///< A pool of states, which is updated. They may keep more steps.
  OptionalInput state_indices;  ///< [N] distinct rows of the pool. -1 marks padding.
  Output y;

  POLYKERN_OPERATOR("causal_conv1d_decode", x, weight, bias, cu_seqlens, activation, state,
                    state_indices, y)
};

struct CausalConv1dBackward : CausalConv1dSequences {
  Input grad_y;
  OptionalInput grad_final_state;
  Output grad_x, grad_weight;
  OptionalOutput grad_bias, grad_initial_state;

  POLYKERN_OPERATOR("causal_conv1d_backward", x, weight, bias, cu_seqlens, activation,
                    initial_state, valid, grad_y, grad_final_state, grad_x, grad_weight, grad_bias,
                    grad_initial_state)
};

}  // namespace POLYKERN_PUBLIC polykern
