#include "runtime/outputs.h"

#include "polykern/ops/batch_norm.h"

namespace polykern {
namespace {

template <class Op>
int64_t channels_of(const Op& op) {
  const bool known = op.channel_axis >= -op.x.rank && op.channel_axis < op.x.rank;
  return known ? op.x.size(op.channel_axis) : 0;
}

}  // namespace

template <>
void describe_outputs(BatchNorm& op) {
  const Outputs outputs(op.x);
  outputs.laid_out_like(op.y, op.x);
  outputs.dense(op.moments, DType::float64, {3, channels_of(op)});
  if (!op.training) return;
  outputs.like(op.next_mean, op.running_mean);
  outputs.like(op.next_var, op.running_var);
}

template <>
void describe_outputs(BatchNormBackward& op) {
  const Outputs outputs(op.x);
  outputs.laid_out_like(op.grad_x, op.x);
  outputs.like(op.grad_weight, op.weight);
  outputs.like(op.grad_bias, op.bias);
  outputs.if_wanted(op.sums, DType::float64, {2, channels_of(op)});
}

}  // namespace polykern
