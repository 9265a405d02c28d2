#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Rotary position embedding of up to three tensors. An output may be its own input.
struct Rope {
  Input q;                  ///< [B,S,H,D] or [total,H,D].
  OptionalInput k, v;       ///< Like q, each with its own H.
  OptionalInput cos, sin;   ///< [L,W], [B,S,W] or [1,S,W], with W = R or R/2. Else from `base`.
  OptionalInput positions;  ///< [B,S], [1,S] or [S]. Else 0 to S-1.
  Output q_out;
  OptionalOutput k_out, v_out;
  bool interleaved = false;           ///< Pair channels (2i, 2i+1) instead of (i, i+R/2).
  double base = 10000.0;              ///< Pair i turns by position * base^(-2i/R).
  std::optional<int64_t> rotary_dim;  ///< R, the number of channels rotated. Else D.
  bool time_major = false;            ///< q, k and v are [S,B,H,D].
  bool transposed = false;            ///< Apply the transposed map, which is the backward pass.

  POLYKERN_OPERATOR("rope", q, k, v, cos, sin, positions, q_out, k_out, v_out, interleaved, base,
                    rotary_dim, time_major, transposed)
};

#define POLYKERN_NORM_ROPE_OPERATOR(name, ...)                                                     \
  POLYKERN_OPERATOR(name, q, k, v, cos, sin, positions, q_weight, k_weight, v_weight, interleaved, \
                    base, rotary_dim, eps, norm_offset, __VA_ARGS__)

/// The first fields are as in `Rope`.
struct NormRopeInputs {
  Input q;
  OptionalInput k, v, cos, sin, positions;
  bool interleaved = false;
  double base = 10000.0;
  std::optional<int64_t> rotary_dim;
  OptionalInput q_weight, k_weight,
      v_weight;  ///< [D]. The scale is norm_offset + weight, or else 1.
  double eps = 1e-6;
  double norm_offset = 0;
};

/// An RMS norm of each head, and then `Rope`.
struct NormRope : NormRopeInputs {
  using Backward = struct NormRopeBackward;

  Output q_out;
  OptionalOutput k_out, v_out;

  POLYKERN_NORM_ROPE_OPERATOR("norm_rope", q_out, k_out, v_out)
};

/// Without the gradient of an output, its input and weight get none.
struct NormRopeBackward : NormRopeInputs {
  Input grad_q_out;
  OptionalInput grad_k_out, grad_v_out;
  Output grad_q;
  OptionalOutput grad_k, grad_v, grad_q_weight, grad_k_weight, grad_v_weight;

  POLYKERN_NORM_ROPE_OPERATOR("norm_rope_backward", grad_q_out, grad_k_out, grad_v_out, grad_q,
                              grad_k, grad_v, grad_q_weight, grad_k_weight, grad_v_weight)
};

#undef POLYKERN_NORM_ROPE_OPERATOR

}  // namespace POLYKERN_PUBLIC polykern
