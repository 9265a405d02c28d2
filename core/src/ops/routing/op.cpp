#include <cmath>

#include "ops/moe/checks.h"
#include "ops/routing/kernels.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

void check_scale(const MoeRouteInputs& op, const Checks& checks) {
  if (!std::isfinite(float(op.scale))) checks.fail(&op.scale, "must be finite, got ", op.scale);
}

}  // namespace

routing::Scores::Scores(const MoeRouteInputs& op, int k)
    : logits(op.logits),
      tokens(op.logits.size(0)),
      count(op.logits.size(1)),
      k(k),
      softmax(Scoring{op.scoring} == Scoring::softmax),
      normalize(op.normalize),
      scale(op.scale) {}

routing::Forward::Forward(const MoeRoute& op)
    : Scores(op, op.k),
      bias(op.bias),
      groups(op.groups),
      top_groups(op.top_groups),
      group_k(lesser<int>(op.group_k, count / groups)),
      weights(op.weights.data),
      experts(static_cast<int32_t*>(op.experts.data)) {}

routing::Backward::Backward(const MoeRouteBackward& op)
    : Scores(op, op.experts.size(1)),
      experts(op.experts),
      grad_weights(op.grad_weights),
      grad_logits(op.grad_logits) {}

template <>
void check(const MoeRoute& op, Checks& checks) {
  check_scale(op, checks);
}

template <>
void check(const MoeRouteBackward& op, Checks& checks) {
  check_scale(op, checks);
  moe::check_choices(checks, op.experts, op.logits.size(1), "experts");
}

POLYKERN_PASS(MoeRoute, routing::Forward);
POLYKERN_PASS(MoeRouteBackward, routing::Backward);
POLYKERN_PLAN(MoeRoute, "gpu_rows", routing::run_gpu, routing::run_cpu);
POLYKERN_PLAN(MoeRouteBackward, "gpu_rows", routing::run_gpu, routing::run_cpu);

}  // namespace polykern
