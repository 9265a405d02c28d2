#include "declaration/declaration.h"
#include "polykern/ops/norm.h"

namespace polykern {
namespace {

/// `rows` has x's shape and dtype, and `wide` is the residual or the total. Returns D.
Size declare_rows(const Input& rows, const OptionalInput& weight, const OptionalInput& wide,
                  Declaration& declare) {
  const Size D("D");
  declare.tensor(rows, kFloat, {leading(rows), D}).spelled("[...,D]");
  declare.require(rows, D <= 1 << 30, "must have a D of at most 2^30, got {}", {D});
  declare.tensor(weight, kFloat, {D});
  declare.tensor(wide, kFloat, {leading(rows), D});
  return D;
}

Size declare_forward(const NormTensors& op, Declaration& declare) {
  const Size D = declare_rows(op.x, op.weight, op.residual, declare);
  declare.like(op.y, op.x);
  declare.together(op.total, op.residual);
  declare.like(op.total, op.residual);
  return D;
}

Size declare_backward(const NormGradients& op, Declaration& declare) {
  const Size D = declare_rows(op.grad_y, op.weight, op.total, declare);
  declare.like(op.x, op.grad_y);
  declare.like(op.grad_total, op.total);
  declare.like(op.grad_x, op.grad_y);
  declare.like(op.grad_residual, op.total)
      .only_if(given(op.total) && !(dtype_of(op.total) == dtype_of(op.grad_y)));
  declare.like(op.grad_weight, op.weight);
  return D;
}

void declare_gate(const RmsNormOptions& op, const TensorView& rows, Declaration& declare) {
  declare.like(op.gate, rows);
  declare.one_of(op.gate_activation, {int64_t(Activation::silu), int64_t(Activation::sigmoid)});
}

}  // namespace

POLYKERN_DECLARE(RmsNorm) {
  declare_forward(op, declare);
  declare_gate(op, op.x, declare);
}

POLYKERN_DECLARE(RmsNormBackward) {
  declare_backward(op, declare);
  declare_gate(op, op.grad_y, declare);
  declare.like(op.grad_gate, op.gate);
}

POLYKERN_DECLARE(LayerNorm) {
  const Size D = declare_forward(op, declare);
  declare.tensor(op.bias, kFloat, {D});
}

POLYKERN_DECLARE(LayerNormBackward) {
  const Size D = declare_backward(op, declare);
  declare.tensor(op.bias, kFloat, {D});
  declare.like(op.grad_bias, op.bias);
}

}  // namespace polykern
