#pragma once

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

enum class Scoring : int64_t { softmax, sigmoid };

struct MoeRouteInputs {
  Input logits;            ///< [S,E].
  int64_t scoring = 0;     ///< A `Scoring`, which turns the logits into scores.
  bool normalize = false;  ///< Divides the chosen scores by their sum plus 1e-20.
  double scale = 1;        ///< Multiplies them last.
};

/// Picks each token's k best experts, and weighs them. Ties go to the lower expert or group, and
/// NaN ranks last.
struct MoeRoute : MoeRouteInputs {
  using Backward = struct MoeRouteBackward;

  OptionalInput bias;  ///< [E], added to the scores for the choice only.
  int64_t k = 1;
  /// The experts come in equal groups, and only the `top_groups` best may be chosen from. A group
  /// ranks by the sum of its `group_k` best.
  int64_t groups = 1, top_groups = 1, group_k = 2;

  Output weights;  ///< [S,k], in float32, or in float64 beside float64.
  Output experts;  ///< [S,k] int32, best first.

  POLYKERN_OPERATOR("moe_route", logits, scoring, normalize, scale, bias, k, groups, top_groups,
                    group_k, weights, experts)
};

struct MoeRouteBackward : MoeRouteInputs {
  Input experts, grad_weights;
  Output grad_logits;

  POLYKERN_OPERATOR("moe_route_backward", logits, scoring, normalize, scale, experts, grad_weights,
                    grad_logits)
};

}  // namespace POLYKERN_PUBLIC polykern
