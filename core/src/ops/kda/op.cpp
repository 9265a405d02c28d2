#include <cmath>

#include "ops/kda/kernels.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

namespace polykern {

POLYKERN_PASS(Kda, kda::Forward);
POLYKERN_PASS(KdaDecode, kda::Forward);
POLYKERN_PASS(KdaBackward, kda::Backward);

namespace {

void check_inputs(const KdaInputs& op, const TensorView& valid, const Checks& checks) {
  for (const TensorView* view : {&op.A_log, &op.dt_bias}) {
    if (*view && op.gate == kKdaGateLog)
      checks.fail(view, "must be None when gate is 'log', got a tensor");
  }
  const std::optional<double>& bound = op.lower_bound;
  if (op.gate != kKdaGateSigmoid) {
    if (bound) checks.fail(&bound, "must be None unless gate is 'sigmoid', got ", *bound);
  } else if (!bound) {
    checks.fail(&bound, "must be given when gate is 'sigmoid', got None");
  } else if (!(*bound <= 0) || std::isinf(static_cast<float>(*bound))) {
    checks.fail(&bound, "must be finite and at most 0, got ", *bound);
  }
  if (op.scale && !std::isfinite(*op.scale))
    checks.fail(&op.scale, "must be finite, got ", *op.scale);
  check_sequences(checks, op.q.size(-3), op.cu_seqlens, valid);
}

/// Such a gate would make the state grow. GPU kernels look for one as they go.
template <class Op>
void check_log_gates(const Op& op, const Checks& checks) {
  if (op.gate != kKdaGateLog || op.g.elements() == 0) return;
  const auto host = checks.indices(op.g);
  if (!host) return;
  Op copy = op;
  copy.g = host->view;
  const auto offsets = checks.indices(op.cu_seqlens);
  if (offsets) copy.cu_seqlens = offsets->view;
  auto& padding = [&]() -> auto& {
    if constexpr (std::is_same_v<Op, KdaDecode>) {
      return copy.state_indices;
    } else {
      return copy.valid;
    }
  }();
  const auto host_padding = checks.indices(padding);
  if (host_padding) padding = host_padding->view;
  if (const double gate = kda::greatest_gate(typename PassOf<Op>::type(copy), checks.context());
      gate > 0) {
    checks.fail(&op.g, "must be at most 0 when gate is 'log', got ", gate,
                ". For raw gates, pass gate='softplus' or 'sigmoid'.");
  }
}

template <class Op>
const char* decline_recurrent(const Op& op) {
  const Sequences batch(op.q.size(-4), op.q.size(-3), op.cu_seqlens, {});
  return batch.rows * batch.length > 16 * batch.count ? "sequences average over 16 tokens"
                                                      : nullptr;
}

template <class Op>
const char* decline_tensor_cores(const Op& op) {
  if (size_of(op.q.dtype) != 2) return "q is not float16 or bfloat16";
  const int64_t keys = op.q.size(-1), values = op.v.size(-1);
  if (keys % 8 || values % 8 || keys * values == 0) return "K or V is not a multiple of 8";
  bool aligned;
  if constexpr (std::is_same_v<Op, KdaBackward>) {
    aligned = kda::has_aligned_rows(op.grad_q) && kda::has_aligned_rows(op.grad_k) &&
              kda::has_aligned_rows(op.grad_v) &&
              (op.g.rank < op.q.rank || kda::has_aligned_rows(op.grad_g));
  } else {
    aligned = kda::has_aligned_rows(op.out);
  }
  return aligned ? nullptr : "a result's rows are not aligned to 16 bytes";
}

template <kda::Products products, class Pass>
void run_chunked(const Pass& pass, const Context& context, Workspace& workspace) {
  kda::run_chunked(products, pass, context, workspace);
}

// clang-format off
#define POLYKERN_CHUNKED_AND_CPU_KERNELS                                            \
  POLYKERN_GPU_KERNEL("gpu_tensor_cores", decline_tensor_cores<Op>,                 \
                      run_chunked<kda::Products::tensor_cores>)                     \
  POLYKERN_GPU_KERNEL("gpu_portable", nullptr, run_chunked<kda::Products::float32>) \
  POLYKERN_CPU_KERNELS(kda::run_cpu)

template <class Op>
Kernels<Op> forward_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_GPU_KERNEL("gpu_recurrent", decline_recurrent<Op>, kda::forward_recurrent)
      POLYKERN_CHUNKED_AND_CPU_KERNELS};
  return table;
}
// clang-format on

template <class Op>
Kernels<Op> backward_kernels() {
  static constexpr Kernel<Op> table[] = {POLYKERN_CHUNKED_AND_CPU_KERNELS};
  return table;
}

}  // namespace

template <>
void check(const Kda& op, Checks& checks) {
  check_inputs(op, op.valid, checks);
  check_log_gates(op, checks);
}

template <>
void check(const KdaDecode& op, Checks& checks) {
  check_inputs(op, {}, checks);
  check_state_indices(checks, op.state_indices, op.state);
  check_log_gates(op, checks);
}

template <>
void check(const KdaBackward& op, Checks& checks) {
  check_inputs(op, op.valid, checks);
  check_log_gates(op, checks);
}

POLYKERN_PLAN_WITH(Kda, forward_kernels);
POLYKERN_PLAN_WITH(KdaDecode, forward_kernels);
POLYKERN_PLAN_WITH(KdaBackward, backward_kernels);

}  // namespace polykern
