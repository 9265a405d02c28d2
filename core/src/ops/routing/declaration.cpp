#include "declaration/declaration.h"

#include "polykern/ops/moe.h"
#include "polykern/ops/routing.h"

namespace polykern {
namespace {

void declare_logits(const MoeRouteInputs& op, const Size& S, const Size& E, Declaration& declare) {
  declare.tensor(op.logits, kFloat, {S, E});
  declare.require(op.logits, 1 <= E && E <= kMoeMaxExperts,
                  "must have between 1 and {} experts, got {}", {kMoeMaxExperts, E});
  declare.between(op.scoring, int64_t(Scoring::softmax), int64_t(Scoring::sigmoid));
}

}  // namespace

POLYKERN_DECLARE(MoeRoute) {
  const Size S("S"), E("E"), k("k", field(op.k));
  const Expression groups = field(op.groups), open = E / groups * field(op.top_groups);
  declare_logits(op, S, E, declare);
  declare.tensor(op.bias, kFloat, {E});
  declare.between(op.groups, 1, kMoeMaxExperts);
  declare.require(op.groups, E % groups == 0, "must divide the {} experts, got {}", {E, groups});
  declare.between(op.top_groups, 1, groups);
  declare.between(op.group_k, 1, 2);
  declare.between(op.k, 1, kMoeMaxExperts);
  declare.require(op.k, k <= open, "must be between 1 and {}, got {}", {open, k});
  declare.tensor(op.weights, accumulator_of(op.logits), {S, k}).contiguous();
  declare.tensor(op.experts, DType::int32, {S, k}).contiguous();
}

POLYKERN_DECLARE(MoeRouteBackward) {
  const Size S("S"), E("E"), k("k");
  declare_logits(op, S, E, declare);
  declare.tensor(op.experts, kIndex, {S, k});
  declare.require(op.experts, k <= E, "must have at most {} choices a token, got {}", {E, k});
  declare.tensor(op.grad_weights, kFloat, {S, k});
  declare.like(op.grad_logits, op.logits);
}

}  // namespace polykern
