#include "ops/moe/kernels.h"

#include <algorithm>

namespace polykern::moe {

Selection::Selection(const MoeDispatch& op)
    : gates(op.gates),
      weights(op.weights),
      bias(op.bias),
      experts(static_cast<int32_t*>(op.experts.data)),
      tokens(op.gates.size(0)),
      num_experts(op.gates.size(1)),
      k(op.k) {}

Placement::Placement(const TensorView& x, const TensorView& experts, int64_t num_experts,
                     std::optional<int64_t> capacity, const TensorView& y, const TensorView& rows,
                     const TensorView& offsets)
    : x(x),
      y(y),
      experts(experts),
      weights(TensorView()),
      rows(static_cast<int32_t*>(rows.data)),
      offsets(static_cast<int32_t*>(offsets.data)),
      rows_by_choice(nullptr),
      choice_ends(nullptr),
      tokens(x.size(0)),
      width(x.size(1)),
      num_experts(num_experts),
      k(experts.size(1)),
      capacity(std::min<int64_t>(capacity.value_or(INT32_MAX), INT32_MAX)),
      y_rows(y.size(0)),
      padded(capacity.has_value()),
      fills_all_rows(false) {}

Placement::Placement(const MoePermute& op)
    : Placement(op.x, op.experts, op.num_experts, op.capacity, op.y, op.rows, op.offsets) {}

Placement::Placement(const MoeDispatch& op)
    : Placement(op.x, op.experts, op.gates.size(1), op.capacity, op.y, op.rows, op.offsets) {
  weights = op.weights;
  rows_by_choice = static_cast<int32_t*>(op.rows_by_choice.data);
  choice_ends = static_cast<int64_t*>(op.choice_ends.data);
  padded &= op.padded;
  fills_all_rows = !op.capacity;
}

Combination::Combination(const MoeCombineInputs& op, const TensorView& out)
    : y(op.y),
      weights(op.weights),
      rows(op.rows),
      out(out),
      tokens(op.rows.size(0)),
      width(op.y.size(1)),
      y_rows(op.y.size(0)),
      k(op.rows.size(1)),
      rule(op.skip_zero_weights ? Weights::skip_zero : Weights::as_given) {}

Combination::Combination(const MoeDispatchBackward& op)
    : Combination({op.grad_y, {}, op.rows}, op.grad_x) {
  if (!op.positive_only) return;
  weights = op.weights;
  rule = Weights::one_if_positive;
}

GateGrads::GateGrads(const MoeDispatchBackward& op)
    : weights(op.weights),
      rows(op.rows),
      experts(op.experts),
      grad_weights(op.grad_weights),
      grad_gates(op.grad_gates),
      tokens(op.gates.size(0)),
      num_experts(op.gates.size(1)),
      k(op.rows.size(1)),
      positive_only(op.positive_only) {}

}  // namespace polykern::moe
