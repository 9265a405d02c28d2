#include <cmath>

#include "ops/cross_entropy/schedule.h"
#include "runtime/kernel.h"

#if POLYKERN_CUDA
#include "gpu/arch/cuda/tensor_map.cuh"
#endif

namespace polykern {
namespace {

using cross_entropy::Steps;

void check_inputs(const LossInputs& op, int64_t classes, const Checks& checks) {
  if (!(op.label_smoothing >= 0 && op.label_smoothing <= 1))
    checks.fail(&op.label_smoothing, "must be between 0 and 1, got ", op.label_smoothing);
  for (const double* number : {&op.softcap, &op.z_loss}) {
    if (!(*number >= 0) || std::isinf(float(*number)))
      checks.fail(number, "must be finite and at least 0, got ", *number);
  }
  if (!std::isfinite(float(op.logit_scale)))
    checks.fail(&op.logit_scale, "must be finite, got ", op.logit_scale);

  const auto host = checks.indices(op.labels);
  if (!host) return;
  const cross_entropy::Tokens tokens{RowsView::column(host->view)};
  for (int64_t token = 0; token < tokens.labels.count; ++token) {
    const int64_t label = tokens.label(token);
    if (label != op.ignore_index && (label < 0 || label >= classes)) {
      checks.fail(&op.labels, "must hold ignore_index or one of the ", classes, " classes, got ",
                  label, " for token ", token);
    }
  }
}

/// The declaration says nothing of a tensor whose condition does not hold.
void refuse_unless(bool allowed, const TensorView& view, const Checks& checks) {
  if (view && !allowed) checks.fail(&view, "must be None with these options, got a tensor");
}

template <class Op>
void check_linear(const Op& op, bool early, const Checks& checks) {
  check_inputs(op, op.weight.size(0), checks);
  early &= Reduction{op.reduction} != Reduction::none;
  refuse_unless(early && op.x_needs_grad, op.early_x, checks);
  refuse_unless(early && op.weight_needs_grad, op.early_weight, checks);
  refuse_unless(early && op.bias, op.early_bias, checks);
}

template <Isa isa, class Op>
void run_on_cpu(const Op& op, const Context& context, Workspace& workspace) {
  // Most probabilities of a confident model are denormal.
  const FlushDenormals flushing;
  cross_entropy::run(cross_entropy::cpu_steps<isa>(), op, {}, context, workspace);
}

#if POLYKERN_GPU
template <auto multiply, class Op>
void run_on_gpu(const Op& op, const Context& context, Workspace& workspace) {
  Steps steps = cross_entropy::portable_steps();
  steps.multiply = multiply;
  cross_entropy::run(steps, op, Faults::of<Op>(context), context, workspace);
}
#endif

#if POLYKERN_CUDA
template <class Op>
const char* decline_hopper(const Op& op) {
  if (op.x.elements() == 0) return "x is empty";
  if (size_of(op.x.dtype) != 2) return "x is not float16 or bfloat16";
  return gpu::hopper::runs_on(op.x.device.device_id) ? nullptr
                                                     : "it needs sm_90, and a build for sm_90a";
}
#endif

// clang-format off
template <class Op>
Kernels<Op> linear_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_CUDA_KERNEL("gpu_hopper", decline_hopper<Op>, run_on_gpu<gemm::multiply_floats_hopper>)
      POLYKERN_GPU_KERNEL("gpu_portable", nullptr, run_on_gpu<gemm::multiply_floats_portable>)
      POLYKERN_CPU_KERNELS(run_on_cpu)};
  return table;
}
// clang-format on

}  // namespace

template <>
void check(const CrossEntropy& op, Checks& checks) {
  check_inputs(op, op.logits.size(-1), checks);
}

template <>
void check(const CrossEntropyBackward& op, Checks& checks) {
  check_inputs(op, op.logits.size(-1), checks);
}

template <>
void check(const LinearCrossEntropy& op, Checks& checks) {
  check_linear(op, op.for_backward, checks);
}

template <>
void check(const LinearCrossEntropyBackward& op, Checks& checks) {
  check_linear(op, true, checks);
  refuse_unless(op.x_needs_grad, op.grad_x, checks);
  refuse_unless(op.weight_needs_grad, op.grad_weight, checks);
}

POLYKERN_PLAN(CrossEntropy, "gpu_rows", run_on_gpu<nullptr>, run_on_cpu);
POLYKERN_PLAN(CrossEntropyBackward, "gpu_rows", run_on_gpu<nullptr>, run_on_cpu);
POLYKERN_PLAN_WITH(LinearCrossEntropy, linear_kernels);
POLYKERN_PLAN_WITH(LinearCrossEntropyBackward, linear_kernels);

}  // namespace polykern
