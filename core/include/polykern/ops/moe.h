#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

inline constexpr int kMoeMaxExperts = 1024;

/// Picks each token's k best experts, and copies it to one row of y for each. Outputs are
/// contiguous.
///
/// Without a capacity, y is [S*k,D], sorted by expert and then by token. With one, it is
/// [E*capacity,D], and first choices win slots before second choices. Unused rows are zero.
struct MoeDispatch {
  using Backward = struct MoeDispatchBackward;

  Input x;             ///< [S,D].
  Input gates;         ///< [S,E]. Ties go to the lower expert, and NaN ranks last.
  OptionalInput bias;  ///< [E], added to the gates for the choice only.
  int64_t k = 1;
  std::optional<int64_t> capacity;
  bool padded = true;  ///< If false, a capacity only leaves zero rows in the layout without one.

  Output y;
  Output weights;                 ///< [S,k], like gates: each choice's gate, or 0 if dropped.
  Output rows;                    ///< [S,k] int32: each choice's row of y, or -1 if dropped.
  Output offsets;                 ///< [E+1] int32: the running count of kept choices.
  Output experts;                 ///< [S,k] int32, best first.
  OptionalOutput rows_by_choice;  ///< [k,S] int32: `rows` transposed, with 0 for -1.
  OptionalOutput choice_ends;     ///< [E] int64: the running count of all choices.

  POLYKERN_OPERATOR("moe_dispatch", x, gates, bias, k, capacity, padded, y, weights, rows, offsets,
                    experts, rows_by_choice, choice_ends)
};

struct MoeDispatchBackward {
  Input gates, weights, rows, experts;
  Input grad_y;
  OptionalInput grad_weights;
  bool positive_only = false;  ///< Only choices with a weight above 0 pass gradients.
  Output grad_x, grad_gates;

  POLYKERN_OPERATOR("moe_dispatch_backward", gates, weights, rows, experts, grad_y, grad_weights,
                    positive_only, grad_x, grad_gates)
};

/// MoeDispatch for choices that are already made. Its backward is MoeCombine without weights.
struct MoePermute {
  Input x;
  Input experts;  ///< [S,k], with -1 for none.
  int64_t num_experts = 1;
  std::optional<int64_t> capacity;
  Output y, rows, offsets;

  POLYKERN_OPERATOR("moe_permute", x, experts, num_experts, capacity, y, rows, offsets)
};

/// out[s] is the sum over j of weights[s,j] * y[rows[s,j]].
struct MoeCombineInputs {
  Input y;                         ///< [R,D].
  OptionalInput weights;           ///< [S,k]. Else ones.
  Input rows;                      ///< [S,k], with -1 for none.
  bool skip_zero_weights = false;  ///< A weight of 0 also means none.
};

struct MoeCombine : MoeCombineInputs {
  using Backward = struct MoeCombineBackward;

  Output out;  ///< [S,D].

  POLYKERN_OPERATOR("moe_combine", y, weights, rows, skip_zero_weights, out)
};

/// The rows in use must be distinct.
struct MoeCombineBackward : MoeCombineInputs {
  Input grad_out;
  Output grad_y;
  OptionalOutput grad_weights;

  POLYKERN_OPERATOR("moe_combine_backward", y, weights, rows, skip_zero_weights, grad_out, grad_y,
                    grad_weights)
};

}  // namespace POLYKERN_PUBLIC polykern
