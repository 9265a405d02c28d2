#include "ops/batch_norm/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

void check_eps(const double& eps, const Checks& checks) {
  if (!(eps >= 0)) checks.fail(&eps, "must not be negative, got ", eps);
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
  check_eps(op.eps, checks);
  if (!(op.momentum >= 0 && op.momentum <= 1)) {
    checks.fail(&op.momentum, "must be between 0 and 1, got ", op.momentum);
  }
  if (!op.training && !op.running_mean)
    checks.fail(&op.running_mean, "must be given in evaluation, got None");
  if (!op.training && op.next_mean)
    checks.fail(&op.next_mean, "must be None in evaluation, got a tensor");
  checks.allow_in_place(op.next_mean, op.running_mean);
  checks.allow_in_place(op.next_var, op.running_var);
  const int64_t channels = op.x.size(op.channel_axis);
  const bool trains_on_x = op.y && op.training && !op.given_moments;
  if (trains_on_x && op.unbiased && channels > 0 && op.x.elements() == channels) {
    checks.fail(&op.x, "must have more than one value for each channel in training, got ",
                shape_of(op.x));
  }
}

template <>
void check(const BatchNormBackward& op, Checks& checks) {
  check_eps(op.eps, checks);
}

POLYKERN_PLAN(BatchNorm, "gpu_two_pass", batch_norm::forward_gpu, batch_norm::forward_cpu);
POLYKERN_PLAN(BatchNormBackward, "gpu_two_pass", batch_norm::backward_gpu,
              batch_norm::backward_cpu);

}  // namespace polykern
