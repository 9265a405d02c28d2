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

}  // namespace POLYKERN_PUBLIC polykern
