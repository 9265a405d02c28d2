#include "declaration/declaration.h"

#include "polykern/ops/moe.h"

namespace polykern {
namespace {

void declare_choices(const Input& choices, const Size& S, const Size& k, Declaration& declare) {
  declare.tensor(choices, kIndex, {S, k});
  declare.require(choices, k <= kMoeMaxExperts, "must have at most {} choices a token, got {}",
                  {kMoeMaxExperts, k});
}

/// Where S tokens of D channels go, when each makes k choices among E experts.
template <class Op>
void declare_placement(const Op& op, const Size& S, const Size& D, const Size& E, const Size& k,
                       const Expression& padded, Declaration& declare) {
  // Rows are int32.
  declare.require(op.x, S * k <= INT32_MAX,
                  "must make at most 2^31 - 1 choices, got {} tokens of {}", {S, k});
  declare.between(op.capacity, 0, either(padded, INT32_MAX, INT64_MAX));
  const Expression capacity = field(op.capacity), has_slots = given(op.capacity) && padded;
  const Size rows("rows", either(has_slots, E * capacity, S * k));
  declare.require(op.capacity, rows <= INT32_MAX, "must be between 0 and {}, got {}",
                  {INT32_MAX / E, capacity});
  declare.tensor(op.y, same_as(op.x), {rows, D}).contiguous();
  declare.tensor(op.rows, DType::int32, {S, k}).contiguous();
  declare.tensor(op.offsets, DType::int32, {E + 1}).contiguous();
}

/// Returns the shape of the sums.
Axes declare_combination(const MoeCombineInputs& op, Declaration& declare) {
  const Size S("S"), D("D"), k("k");
  declare.tensor(op.y, kFloat, {Size("rows"), D});
  declare_choices(op.rows, S, k, declare);
  declare.tensor(op.weights, kFloat, {S, k});
  return {S, D};
}

}  // namespace

POLYKERN_DECLARE(MoeDispatch) {
  const Size S("S"), D("D"), E("E"), k("k", field(op.k));
  declare.tensor(op.x, kFloat, {S, D});
  declare.tensor(op.gates, kFloat, {S, E});
  declare.require(op.gates, 1 <= E && E <= kMoeMaxExperts,
                  "must have between 1 and {} experts, got {}", {kMoeMaxExperts, E});
  declare.tensor(op.bias, kFloat, {E});
  declare.between(op.k, 1, kMoeMaxExperts);
  declare.require(op.k, k <= E, "must be between 1 and {}, got {}", {E, k});
  declare_placement(op, S, D, E, k, field(op.padded), declare);
  declare.tensor(op.weights, same_as(op.gates), {S, k}).contiguous();
  declare.tensor(op.experts, DType::int32, {S, k}).contiguous();
  declare.tensor(op.rows_by_choice, DType::int32, {k, S}).contiguous().on_request();
  declare.tensor(op.choice_ends, DType::int64, {E}).contiguous().on_request();
}

POLYKERN_DECLARE(MoeDispatchBackward) {
  const Size S("S"), D("D"), k("k");
  declare.tensor(op.gates, kFloat, {S, Size("E")});
  declare.tensor(op.grad_y, kFloat, {Size("rows"), D});
  declare_choices(op.rows, S, k, declare);
  declare.tensor(op.experts, kIndex, {S, k});
  declare.tensor(op.weights, same_as(op.gates), {S, k});
  declare.like(op.grad_weights, op.weights);
  declare.tensor(op.grad_x, same_as(op.grad_y), {S, D}).contiguous();
  declare.like(op.grad_gates, op.gates).contiguous();
}

POLYKERN_DECLARE(MoePermute) {
  const Size S("S"), D("D"), E("E", field(op.num_experts)), k("k");
  declare.tensor(op.x, kFloat, {S, D});
  declare.between(op.num_experts, 1, kMoeMaxExperts);
  declare_choices(op.experts, S, k, declare);
  declare_placement(op, S, D, E, k, true, declare);
}

POLYKERN_DECLARE(MoeCombine) {
  const Axes sums = declare_combination(op, declare);
  declare.tensor(op.out, same_as(op.y), sums);
}

POLYKERN_DECLARE(MoeCombineBackward) {
  const Axes sums = declare_combination(op, declare);
  declare.tensor(op.grad_out, same_as(op.y), sums);
  declare.like(op.grad_y, op.y).contiguous();
  declare.together(op.weights, op.grad_weights);
  declare.like(op.grad_weights, op.weights);
}

}  // namespace polykern
