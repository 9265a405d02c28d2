#include "declaration/declaration.h"

#include "polykern/ops/experts.h"
#include "polykern/ops/moe.h"

namespace polykern {
namespace {

/// [E,N,K], for products with x.
void declare_stack(const Input& stack, const OptionalInput& scale, const Input& x, const Size& E,
                   const Size& N, const Size& K, const char* spelling, Declaration& declare) {
  const Expression nibbles = dtype_of(stack) == DType::uint8;
  declare.tensor(stack, {}, {E, N, either(nibbles, K / 2, K)}).spelled(spelling);
  declare.tensor(stack, same_as(x)).only_if(!given(scale));
  declare.tensor(stack, {DType::int8, DType::uint8}).only_if(given(scale));
  declare.require(stack, !nibbles || K % 2 == 0, "must have rows of even size for 4 bits, got {}",
                  {K});
  declare.require(stack, 1 <= E && E <= kMoeMaxExperts,
                  "must have between 1 and {} experts, got {}", {kMoeMaxExperts, E});
  declare.tensor(scale, DType::float32);
}

void declare_gradient(const OptionalOutput& gradient, const Input& stack,
                      const OptionalInput& scale, const bool& needed, Declaration& declare) {
  declare.like(gradient, stack).keeping_layout().only_if(field(needed) && !given(scale));
}

/// Returns the shape of y.
Axes declare_grouped(const GroupedMatmulInputs& op, Declaration& declare) {
  const Size R("R"), K("K"), E("E"), N("N");
  declare.tensor(op.x, kFloat, {R, K});
  declare_stack(op.weights, op.scale, op.x, E, N, K, "[E,N,K]", declare);
  declare.tensor(op.offsets, kIndex, {E + 1});
  return {R, N};
}

/// Returns the shape of the pre-activation.
Axes declare_experts(const MoeExpertsInputs& op, Declaration& declare) {
  const Size S("S"), D("D"), k("k"), E("E"), both("2F");
  declare.tensor(op.x, kFloat, {S, D});
  declare.tensor(op.experts, kIndex, {S, k});
  declare.require(op.experts, k <= kMoeMaxExperts, "must have at most {} choices a token, got {}",
                  {kMoeMaxExperts, k});
  declare.tensor(op.weights, kFloat, {S, k});
  declare_stack(op.gate_up, op.gate_up_scale, op.x, E, both, D, "[E,2F,D]", declare);
  declare.require(op.gate_up, both % 2 == 0, "must have an even second axis, got {}", {both});
  declare_stack(op.down, op.down_scale, op.x, E, D, Size("F", both / 2), "[E,D,F]", declare);
  declare.tensor(op.gate_up_bias, kFloat, {E, both});
  declare.tensor(op.down_bias, kFloat, {E, D});
  declare.between(op.activation, int64_t(Activation::relu), int64_t(Activation::sigmoid));
  return {S, k, both};
}

}  // namespace

POLYKERN_DECLARE(GroupedMatmul) {
  const Axes product = declare_grouped(op, declare);
  declare.tensor(op.y, same_as(op.x), product).contiguous();
}

POLYKERN_DECLARE(GroupedMatmulBackward) {
  const Axes product = declare_grouped(op, declare);
  declare.tensor(op.grad_y, same_as(op.x), product);
  declare.like(op.grad_x, op.x).contiguous();
  declare_gradient(op.grad_weights, op.weights, op.scale, op.weights_need_grad, declare);
}

POLYKERN_DECLARE(MoeExperts) {
  const Axes kept = declare_experts(op, declare);
  declare.like(op.out, op.x);
  declare.tensor(op.preactivation, same_as(op.x), kept)
      .contiguous()
      .only_if(field(op.for_backward));
}

POLYKERN_DECLARE(MoeExpertsBackward) {
  const Axes kept = declare_experts(op, declare);
  declare.tensor(op.preactivation, same_as(op.x), kept);
  declare.like(op.grad_out, op.x);
  declare.like(op.grad_x, op.x);
  declare.like(op.grad_weights, op.weights);
  declare_gradient(op.grad_gate_up, op.gate_up, op.gate_up_scale, op.gate_up_needs_grad, declare);
  declare_gradient(op.grad_down, op.down, op.down_scale, op.down_needs_grad, declare);
  declare.like(op.grad_gate_up_bias, op.gate_up_bias);
  declare.like(op.grad_down_bias, op.down_bias);
}

}  // namespace polykern
