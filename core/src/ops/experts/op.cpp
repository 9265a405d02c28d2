#include <cmath>

#include "ops/experts/schedule.h"
#include "ops/moe/checks.h"
#include "ops/quantize/checks.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace {

/// Kernels count along each side in 32 bits.
void check_side(const TensorView& tensor, int64_t size, const char* what, const Checks& checks) {
  constexpr int64_t kMost = 1'000'000'000;
  if (size > kMost) checks.fail(&tensor, "must have at most ", kMost, " ", what, ", got ", size);
}

void check_stack(const TensorView& stack, const TensorView& scale, const Checks& checks) {
  const int64_t size = stack.size(2) * (stack.dtype == DType::uint8 ? 2 : 1);
  check_side(stack, greater(stack.size(1), size), "rows and columns", checks);
  if (!scale) return;
  const bool grouped = scale.rank == 3 && quantize::takes_groups(size, scale.size(2));
  if ((scale.rank != 2 && !grouped) || scale.size(0) != stack.size(0) ||
      scale.size(1) != stack.size(1)) {
    checks.fail(&scale, "must have shape [E,N] or [E,N,K/group_size], with E = ", stack.size(0),
                ", N = ", stack.size(1), ", K = ", size, " and groups of 32, 64 or 128, got ",
                shape_of(scale));
  }
}

void check_grouped(const GroupedMatmulInputs& op, const Checks& checks) {
  check_side(op.x, op.x.size(0), "rows", checks);
  check_stack(op.weights, op.scale, checks);
  check_offsets(checks, op.offsets, op.x.size(0), "rows of x");
}

void check_experts(const MoeExpertsInputs& op, const Checks& checks) {
  check_side(op.experts, greater(op.experts.size(0), op.experts.elements()), "choices", checks);
  check_stack(op.gate_up, op.gate_up_scale, checks);
  check_stack(op.down, op.down_scale, checks);
  if (!std::isnormal(float(op.alpha)) || op.alpha < 0)
    checks.fail(&op.alpha, "must be a finite number above 0, got ", op.alpha);
  if (!std::isfinite(float(op.up_offset)))
    checks.fail(&op.up_offset, "must be finite, got ", op.up_offset);
  if (op.limit && !(*op.limit > 0)) checks.fail(&op.limit, "must be above 0, got ", *op.limit);
  moe::check_choices(checks, op.experts, op.gate_up.size(0), "experts");
}

template <Isa isa, class Op>
void run_on_cpu(const Op& op, const Context& context, Workspace& workspace) {
  experts::run(op, {experts::cpu_steps<isa>(), context, workspace});
}

#if POLYKERN_GPU
template <class Op>
void run_portably(const Op& op, const Context& context, Workspace& workspace) {
  experts::run(op, {experts::portable_steps(), context, workspace, Faults::of<Op>(context)});
}
#endif

}  // namespace

template <>
void check(const GroupedMatmul& op, Checks& checks) {
  check_grouped(op, checks);
}

template <>
void check(const GroupedMatmulBackward& op, Checks& checks) {
  check_grouped(op, checks);
}

template <>
void check(const MoeExperts& op, Checks& checks) {
  check_experts(op, checks);
}

template <>
void check(const MoeExpertsBackward& op, Checks& checks) {
  check_experts(op, checks);
}

POLYKERN_PLAN(GroupedMatmul, "gpu_portable", run_portably, run_on_cpu);
POLYKERN_PLAN(GroupedMatmulBackward, "gpu_portable", run_portably, run_on_cpu);
POLYKERN_PLAN(MoeExperts, "gpu_portable", run_portably, run_on_cpu);
POLYKERN_PLAN(MoeExpertsBackward, "gpu_portable", run_portably, run_on_cpu);

}  // namespace polykern
