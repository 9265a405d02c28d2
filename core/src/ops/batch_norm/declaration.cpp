#include "declaration/declaration.h"

#include "polykern/ops/batch_norm.h"

namespace polykern {
namespace {

/// Returns the number of channels.
template <class Op>
Size declare_inputs(const Op& op, Declaration& declare) {
  declare.tensor(op.x, kFloat).ranks(2, 5).spelled("[N,C] to [N,C,D,H,W], in any order");
  declare.between(op.channel_axis, 0 - rank_of(op.x), rank_of(op.x) - 1);
  const Size C("C", axis_of(op.x, field(op.channel_axis)));
  declare.tensor(op.weight, kFloat, {C});
  declare.tensor(op.bias, kFloat, {C});
  declare.tensor(op.moments, DType::float64, {3, C});
  return C;
}

}  // namespace

POLYKERN_DECLARE(BatchNorm) {
  const Size C = declare_inputs(op, declare);
  declare.tensor(op.running_mean, kFloat, {C});
  declare.tensor(op.running_var, kFloat, {C});
  declare.together(op.running_mean, op.running_var);
  declare.tensor(op.given_moments, DType::float64, {3, C});
  declare.like(op.y, op.x).keeping_layout();
  declare.like(op.next_mean, op.running_mean).only_if(field(op.training));
  declare.like(op.next_var, op.running_var).only_if(field(op.training));
  declare.together(op.next_mean, op.next_var);
}

POLYKERN_DECLARE(BatchNormBackward) {
  const Size C = declare_inputs(op, declare);
  declare.like(op.grad_y, op.x);
  declare.tensor(op.given_sums, DType::float64, {2, C});
  declare.like(op.grad_x, op.x).keeping_layout();
  declare.tensor(op.grad_weight, kFloat, {C}).made_like(op.weight);
  declare.tensor(op.grad_bias, kFloat, {C}).made_like(op.bias);
  declare.tensor(op.sums, DType::float64, {2, C}).on_request();
}

}  // namespace polykern
