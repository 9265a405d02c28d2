#include "declaration/declaration.h"
#include "polykern/ops/cross_entropy.h"

namespace polykern {
namespace {

Expression is_reduced(const LossInputs& op) {
  return !(field(op.reduction) == int64_t(Reduction::none));
}

/// `rows` has one for each token.
void declare_loss(const LossInputs& op, const Input& rows, TensorField loss, Declaration& declare) {
  declare.tensor(op.labels, kIndex, {leading(rows)});
  declare.between(op.reduction, int64_t(Reduction::mean), int64_t(Reduction::none));
  declare.tensor(loss, accumulator_of(rows), {leading(rows, !is_reduced(op))});
}

void limit_classes(const TensorView& view, const Size& V, Declaration& declare) {
  declare.require(view, 1 <= V && V <= 1'000'000'000, "must have 1 to 1000000000 classes, got {}",
                  {V});
}

void declare_logits(const Input& logits, Declaration& declare) {
  const Size V("V");
  declare.tensor(logits, kFloat, {leading(logits), V}).spelled("[...,V]");
  limit_classes(logits, V, declare);
}

/// Early gradients are made if `early` holds.
template <class Op>
void declare_linear(const Op& op, const Expression& early, Declaration& declare) {
  const Size D("D"), V("V");
  declare.tensor(op.x, kFloat, {leading(op.x), D}).spelled("[...,D]");
  declare.require(op.x, D <= 1'000'000'000, "must have a D of at most 1000000000, got {}", {D});
  declare.tensor(op.weight, same_as(op.x), {V, D});
  limit_classes(op.weight, V, declare);
  declare.tensor(op.bias, kFloat, {V});
  const DTypeRule wide = accumulator_of(op.x);
  declare.tensor(op.early_x, wide, {leading(op.x), D})
      .contiguous()
      .only_if(early && field(op.x_needs_grad));
  declare.tensor(op.early_weight, wide, {V, D})
      .contiguous()
      .only_if(early && field(op.weight_needs_grad));
  declare.tensor(op.early_bias, wide, {V}).contiguous().only_if(early && given(op.bias));
}

}  // namespace

POLYKERN_DECLARE(CrossEntropy) {
  declare_logits(op.logits, declare);
  declare_loss(op, op.logits, op.loss, declare);
}

POLYKERN_DECLARE(CrossEntropyBackward) {
  declare_logits(op.logits, declare);
  declare_loss(op, op.logits, op.grad_loss, declare);
  declare.like(op.grad_logits, op.logits);
}

POLYKERN_DECLARE(LinearCrossEntropy) {
  declare_linear(op, field(op.for_backward) && is_reduced(op), declare);
  declare_loss(op, op.x, op.loss, declare);
}

POLYKERN_DECLARE(LinearCrossEntropyBackward) {
  declare_linear(op, is_reduced(op), declare);
  declare_loss(op, op.x, op.grad_loss, declare);
  declare.like(op.grad_x, op.x).only_if(field(op.x_needs_grad));
  declare.like(op.grad_weight, op.weight).only_if(field(op.weight_needs_grad));
  declare.like(op.grad_bias, op.bias);
}

}  // namespace polykern
