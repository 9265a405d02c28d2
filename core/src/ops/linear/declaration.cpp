#include "ops/quantize/checks.h"
#include "polykern/ops/linear.h"

namespace polykern {
namespace {

void limit_int8_terms(const TensorView& left, const Size& K, Declaration& declare) {
  declare.require(left, K <= kMostInt8Terms,
                  "must have a K of at most {}, or int32 could overflow, got {}",
                  {kMostInt8Terms, K});
}

/// Returns the shape of a times b.
template <class Op>
Axes declare_factors(const Op& op, const DTypeRule& dtype, const Size& K, Declaration& declare) {
  const Size N("N");
  declare.tensor(op.a, dtype, {leading(op.a), K});
  declare.tensor(op.b, same_as(op.a), {K, N});
  return {leading(op.a), N};
}

}  // namespace

POLYKERN_DECLARE(Int8Matmul) {
  const Size K("K");
  const Axes product = declare_factors(op, DType::int8, K, declare);
  limit_int8_terms(op.a, K, declare);
  declare.tensor(op.out, DType::int32, product).contiguous();
}

POLYKERN_DECLARE(A8w8Linear) {
  const Size N("N"), K("K");
  const Expression quantised = dtype_of(op.x) == DType::int8;
  declare.tensor(op.qweight, DType::int8, {N, K});
  declare.tensor(op.scale, DType::float32, {N});
  declare.tensor(op.x, {}, {leading(op.x), K});
  limit_int8_terms(op.x, K, declare);
  declare.tensor(op.bias, kFloat, {N});
  declare.tensor(op.x_scale, kFloat);
  declare.between(op.activation, int64_t(Activation::none), int64_t(Activation::silu));
  declare.tensor(op.out, either(quantised, dtype_of(op.out), dtype_of(op.x)), {leading(op.x), N})
      .contiguous();
}

POLYKERN_DECLARE(WeightOnlyLinear) {
  const auto [N, K] = quantize::declare_weight(op, declare);
  declare.tensor(op.x, kFloat, {leading(op.x), K});
  declare.tensor(op.bias, kFloat, {N});
  declare.tensor(op.out, same_as(op.x), {leading(op.x), N}).contiguous();
}

POLYKERN_DECLARE(WeightOnlyLinearBackward) {
  const auto [N, K] = quantize::declare_weight(op, declare);
  declare.tensor(op.grad_out, kFloat, {leading(op.grad_out), N});
  declare.tensor(op.bias, kFloat, {N});
  declare.tensor(op.grad_x, same_as(op.grad_out), {leading(op.grad_out), K}).contiguous();
  declare.together(op.bias, op.grad_bias);
  declare.like(op.grad_bias, op.bias);
}

POLYKERN_DECLARE(Matmul) {
  const Axes product = declare_factors(op, kFloat, Size("K"), declare);
  declare.tensor(op.out, same_as(op.a), product).contiguous();
}

POLYKERN_DECLARE(MatmulBackward) {
  const Axes product = declare_factors(op, kFloat, Size("K"), declare);
  declare.tensor(op.grad_out, same_as(op.a), product);
  declare.like(op.grad_a, op.a).contiguous();
  declare.like(op.grad_b, op.b).contiguous();
}

}  // namespace polykern
