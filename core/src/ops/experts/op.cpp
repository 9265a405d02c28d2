#include <cmath>

#include "ops/experts/schedule.h"
#include "ops/moe/checks.h"
#include "ops/quantize/checks.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

#if POLYKERN_CUDA
#include "gpu/arch/cuda/tensor_map.cuh"
#endif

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

#if POLYKERN_CUDA
template <class Op>
void run_on_hopper(const Op& op, const Context& context, Workspace& workspace) {
  experts::Steps steps = experts::portable_steps();
  steps.multiply = experts::multiply_hopper;
  steps.find_stack_gradient = experts::find_stack_gradient_hopper;
  experts::run(op, {steps, context, workspace, Faults::of<Op>(context)});
}

/// Whether a tensor is absent, or lies in runs of 16 bytes along its axis `inner`.
bool is_aligned(const TensorView& tensor, int inner = -1) {
  if (!tensor) return true;
  int64_t multiples = reinterpret_cast<uintptr_t>(tensor.data) / 2 | tensor.size(inner);
  for (int axis = -tensor.rank; axis < 0; ++axis) {
    if (axis == inner || tensor.size(axis) == 1) continue;
    if (tensor.stride(axis) <= 0 || tensor.stride(axis) >= int64_t{1} << 38) return false;
    multiples |= tensor.stride(axis);
  }
  return tensor.stride(inner) == 1 && multiples % 8 == 0;
}

using Tensors = std::initializer_list<TensorView>;

/// x and the gradient that arrives are copied if they are not aligned, so they do not count.
const char* decline_hopper(const TensorView& x, int64_t rows, Tensors stacks, Tensors others) {
  if (size_of(x.dtype) != 2) return "x is not float16 or bfloat16";
  for (const TensorView& stack : stacks) {
    if (!stack) continue;
    if (stack.dtype != x.dtype) return "a stack is quantised";
    if (rows == 0 || stack.elements() == 0) return "a tensor is empty";
    if ((stack.size(1) | stack.size(2)) % 8) return "a stack's sizes are not multiples of 8";
    if (!is_aligned(stack) && !is_aligned(stack, -2)) return "a stack is not aligned to 16 bytes";
  }
  for (const TensorView& other : others) {
    if (!is_aligned(other)) return "a result is not aligned to 16 bytes";
  }
  return gpu::hopper::runs_on(x.device.device_id) ? nullptr
                                                  : "it needs sm_90, and a build for sm_90a";
}

const char* decline_hopper(const GroupedMatmul& op) {
  return decline_hopper(op.x, op.x.size(0), {op.weights}, {op.y});
}
const char* decline_hopper(const GroupedMatmulBackward& op) {
  return decline_hopper(op.x, op.x.size(0), {op.weights, op.grad_weights}, {op.grad_x});
}
const char* decline_hopper(const MoeExperts& op) {
  return decline_hopper(op.x, op.experts.elements(), {op.gate_up, op.down}, {op.preactivation});
}
const char* decline_hopper(const MoeExpertsBackward& op) {
  return decline_hopper(op.x, op.experts.elements(),
                        {op.gate_up, op.down, op.grad_gate_up, op.grad_down}, {op.preactivation});
}
#endif

// clang-format off
template <class Op>
Kernels<Op> experts_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_CUDA_KERNEL("gpu_hopper", decline_hopper, run_on_hopper)
      POLYKERN_GPU_KERNEL("gpu_portable", nullptr, run_portably)
      POLYKERN_CPU_KERNELS(run_on_cpu)};
  return table;
}
// clang-format on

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

POLYKERN_PLAN_WITH(GroupedMatmul, experts_kernels);
POLYKERN_PLAN_WITH(GroupedMatmulBackward, experts_kernels);
POLYKERN_PLAN_WITH(MoeExperts, experts_kernels);
POLYKERN_PLAN_WITH(MoeExpertsBackward, experts_kernels);

}  // namespace polykern
