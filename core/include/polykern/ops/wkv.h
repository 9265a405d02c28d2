#pragma once

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// The forward pass leaves one checkpoint for the backward pass after this many steps.
inline constexpr int kWkvCheckpointSteps = 64;

/// What both directions of RWKV-4's wkv read. States and checkpoints are float32, or float64
/// beside float64 keys. N is the number of sequences: B, unless they are packed.
struct WkvInputs {
  Input time_decay;          ///< [C]. A step decays the past by exp(w), with w = -exp(time_decay).
  Input time_first;          ///< [C]. Added to the current step's key.
  Input k, v;                ///< [B,T,C], or [total,C] when packed.
  OptionalInput state;       ///< [N,3,C]: (a, b, p). Empty if absent, or where b is 0.
  OptionalInput cu_seqlens;  ///< [N+1] offsets of packed sequences.
  OptionalInput valid;       ///< [B,2]: the first step and the end of each padded row.
  bool decay_is_w = false;   ///< time_decay holds w. Its gradient is still that of log(-w).
};

struct Wkv : WkvInputs {
  using Backward = struct WkvBackward;

  OptionalOutput y;            ///< Like k.
  OptionalOutput final_state;  ///< [N,3,C].
  OptionalOutput checkpoints;  ///< [B, T / kWkvCheckpointSteps, 4, C], opaque.

  POLYKERN_OPERATOR("wkv", time_decay, time_first, k, v, state, cu_seqlens, valid, decay_is_w, y,
                    final_state, checkpoints)
};

struct WkvBackward : WkvInputs {
  Input checkpoints;
  Input grad_y;
  OptionalInput grad_final_state;
  Output grad_time_decay, grad_time_first;  ///< [C], or [B,C] to keep the rows apart.
  OptionalOutput grad_k, grad_v;            ///< Both or neither.
  OptionalOutput grad_state;
  bool add_parameter_grads = false;  ///< Add to grad_time_decay and grad_time_first.

  POLYKERN_OPERATOR("wkv_backward", time_decay, time_first, k, v, state, cu_seqlens, valid,
                    decay_is_w, checkpoints, grad_y, grad_final_state, grad_time_decay,
                    grad_time_first, grad_k, grad_v, grad_state, add_parameter_grads)
};

}  // namespace POLYKERN_PUBLIC polykern
