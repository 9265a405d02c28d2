#include "runtime/outputs.h"

#include "polykern/ops/linear.h"

namespace polykern {

template <>
void describe_outputs(Int8Matmul& op) {
  const Outputs outputs(op.a);
  outputs.rows_like(op.out, DType::int32, op.a, op.b.size(-1));
}

template <>
void describe_outputs(A8w8Linear& op) {
  const Outputs outputs(op.x);
  const DType dtype = op.x.dtype == DType::int8 ? op.out.dtype : op.x.dtype;
  outputs.rows_like(op.out, dtype, op.x, op.qweight.size(-2));
}

template <>
void describe_outputs(WeightOnlyLinear& op) {
  const Outputs outputs(op.x);
  outputs.rows_like(op.out, op.x.dtype, op.x, op.qweight.size(-2));
}

template <>
void describe_outputs(WeightOnlyLinearBackward& op) {
  const Outputs outputs(op.grad_out);
  outputs.rows_like(op.grad_x, op.grad_out.dtype, op.grad_out, op.terms());
  outputs.like(op.grad_bias, op.bias);
}

template <>
void describe_outputs(Matmul& op) {
  const Outputs outputs(op.a);
  outputs.rows_like(op.out, op.a.dtype, op.a, op.b.size(-1));
}

template <>
void describe_outputs(MatmulBackward& op) {
  const Outputs outputs(op.a);
  outputs.like(op.grad_a, op.a);
  outputs.like(op.grad_b, op.b);
}

}  // namespace polykern
