#include "ops/batch_norm/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

/// Returns the number of channels.
template <class Op>
int64_t check_common(const Op& op, const Checks& checks,
                     std::initializer_list<const TensorView*> per_channel) {
  checks.rank(op.x, 2, 5, "[N,C] to [N,C,D,H,W], in any order");
  checks.floating(op.x);
  checks.between(&op.channel_axis, op.channel_axis, -op.x.rank, op.x.rank - 1);
  if (!(op.eps >= 0)) checks.fail(&op.eps, "must not be negative, got ", op.eps);
  const int64_t channels = op.x.size(op.channel_axis);
  for (const TensorView* view : per_channel) {
    checks.floating(*view);
    checks.shape(*view, {channels}, "[C]");
  }
  checks.shape(op.moments, {3, channels}, "[3,C]");
  checks.dtype(op.moments, DType::float64);
  return channels;
}

}  // namespace

batch_norm::Forward::Forward(const BatchNorm& op)
    : layout(op.x, {}, op.y, op.channel_axis),
      weight(op.weight),
      bias(op.bias),
      running_mean(op.running_mean),
      running_var(op.running_var),
      next_mean(op.next_mean),
      next_var(op.next_var),
      given_moments(op.given_moments),
      moments(op.moments),
      momentum(op.momentum),
      eps(op.eps),
      training(op.training),
      unbiased(op.unbiased) {}

batch_norm::Backward::Backward(const BatchNormBackward& op)
    : layout(op.x, op.grad_y, op.grad_x, op.channel_axis),
      weight(op.weight),
      grad_weight(op.grad_weight),
      grad_bias(op.grad_bias),
      moments(op.moments),
      given_sums(op.given_sums),
      sums_out(op.sums),
      eps(op.eps),
      training(op.training) {}

template <>
void check(const BatchNorm& op, Checks& checks) {
  const int64_t channels =
      check_common(op, checks, {&op.weight, &op.bias, &op.running_mean, &op.running_var});
  checks.together(op.running_mean, op.running_var);
  checks.shape(op.given_moments, {3, channels}, "[3,C]");
  checks.dtype(op.given_moments, DType::float64);
  checks.like(op.y, op.x);
  if (!(op.momentum >= 0 && op.momentum <= 1)) {
    checks.fail(&op.momentum, "must be between 0 and 1, got ", op.momentum);
  }
  if (!op.training && !op.running_mean)
    checks.fail(&op.running_mean, "must be given in evaluation, got None");
  if (op.next_mean || op.next_var) {
    if (!op.training) checks.fail(&op.next_mean, "must be None in evaluation, got a tensor");
    for (const auto& [next, running] :
         {std::pair{&op.next_mean, &op.running_mean}, {&op.next_var, &op.running_var}}) {
      checks.together(*next, *running);
      checks.allow_in_place(*next, *running);
      checks.like(*next, *running);
    }
  }
  const bool trains_on_x = op.y && op.training && !op.given_moments;
  if (trains_on_x && op.unbiased && channels > 0 && op.x.elements() == channels) {
    checks.fail(&op.x, "must have more than one value for each channel in training, got ",
                shape_of(op.x));
  }
}

template <>
void check(const BatchNormBackward& op, Checks& checks) {
  const int64_t channels =
      check_common(op, checks, {&op.weight, &op.bias, &op.grad_weight, &op.grad_bias});
  checks.like(op.grad_y, op.x);
  checks.like(op.grad_x, op.x);
  for (const TensorView* sums :
       std::initializer_list<const TensorView*>{&op.given_sums, &op.sums}) {
    checks.shape(*sums, {2, channels}, "[2,C]");
    checks.dtype(*sums, DType::float64);
  }
}

POLYKERN_PLAN(BatchNorm, "gpu_two_pass", batch_norm::forward_gpu, batch_norm::forward_cpu);
POLYKERN_PLAN(BatchNormBackward, "gpu_two_pass", batch_norm::backward_gpu,
              batch_norm::backward_cpu);

}  // namespace polykern
