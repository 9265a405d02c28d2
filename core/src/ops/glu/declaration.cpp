#include "declaration/declaration.h"
#include "polykern/ops/glu.h"

namespace polykern {
namespace {

/// Returns the result's shape.
Axes declare_inputs(const GluInputs& op, Declaration& declare) {
  const Size width("F");
  declare.tensor(op.gate, kFloat, {leading(op.gate), width})
      .spelled("[...,F], or [...,2F] without up");
  declare.like(op.up, op.gate);
  declare.require(op.gate, given(op.up) || width % 2 == 0,
                  "must have an even last axis without up, got {}", {width});
  declare.between(op.activation, int64_t(Activation::relu), int64_t(Activation::sigmoid));
  return {leading(op.gate), Size("F", either(given(op.up), width, width / 2))};
}

}  // namespace

POLYKERN_DECLARE(Glu) {
  const Axes result = declare_inputs(op, declare);
  declare.tensor(op.out, same_as(op.gate), result);
}

POLYKERN_DECLARE(GluBackward) {
  const Axes result = declare_inputs(op, declare);
  declare.tensor(op.grad_out, same_as(op.gate), result);
  declare.like(op.grad_gate, op.gate);
  declare.together(op.grad_up, op.up);
  declare.like(op.grad_up, op.up);
  declare.like(op.recomputed, op.grad_out).on_request();
}

}  // namespace polykern
