#include <cmath>
#include <unordered_set>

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
  const auto bounds = checks.indices(op.valid);
  if (bounds) copy.valid = bounds->view;
  TensorView no_rows;
  TensorView& rows = [&]() -> TensorView& {
    if constexpr (std::is_same_v<Op, KdaDecode>) {
      return copy.state_indices;
    } else {
      return no_rows;
    }
  }();
  const auto host_rows = checks.indices(rows);
  if (host_rows) rows = host_rows->view;
  if (const double gate = kda::greatest_gate(typename PassOf<Op>::type(copy), checks.context());
      gate > 0) {
    checks.fail(&op.g, "must be at most 0 when gate is 'log', got ", gate,
                ". For raw gates, pass gate='softplus' or 'sigmoid'.");
  }
}

void check_draft_indices(const KdaDecode& op, const Checks& checks) {
  const auto drafts = checks.indices(op.draft_indices), own = checks.indices(op.state_indices);
  if (!drafts || !own) return;
  std::unordered_set<int64_t> taken;
  for (int64_t n = 0; n < op.state_indices.size(0); ++n)
    taken.insert(Strided<1>(own->view).integer(n));
  for (int64_t i = 0; i < op.draft_indices.elements(); ++i) {
    const int64_t width = op.draft_indices.size(1);
    const int64_t row = Strided<2>(drafts->view).integer(i / width, i % width);
    if (row < -1 || row >= op.state.size(0)) {
      checks.fail(&op.draft_indices, "must be -1 or one of the ", op.state.size(0),
                  " rows of state, got ", row);
    }
    if (row >= 0 && !taken.insert(row).second) {
      checks.fail(&op.draft_indices, "must be distinct, and none of state_indices, got ", row,
                  " twice");
    }
  }
}

template <class Op>
bool keeps_drafts(const Op& op) {
  if constexpr (std::is_same_v<Op, KdaDecode>) return op.draft_indices.elements() > 0;
  return false;
}

template <class Op>
const char* decline_mixed(const Op& op) {
  if (op.q.size(-3) <= kda::kRecurrentSteps) return "no sequence has over 16 tokens";
  return op.cu_seqlens || op.valid || keeps_drafts(op) ? nullptr : "the sequences are all alike";
}

template <class Op>
const char* decline_recurrent(const Op& op) {
  const Sequences batch(op.q.size(-4), op.q.size(-3), op.cu_seqlens, {});
  return batch.rows * batch.length > kda::kRecurrentSteps * batch.count
             ? "sequences average over 16 tokens"
             : nullptr;
}

template <class Op>
const char* decline_drafts(const Op& op) {
  return keeps_drafts(op) ? "it keeps no drafts" : nullptr;
}

template <class Op>
const char* why_no_tensor_cores(const Op& op) {
  if (size_of(op.q.dtype) != 2) return "q is not float16 or bfloat16";
  const int64_t keys = op.q.size(-1), values = op.v.size(-1);
  if (keys % 8 || values % 8 || keys * values == 0) return "K or V is not a multiple of 8";
  if (keys > kda::kMostTensorCoreKeys) return "K is too large for this card's shared memory";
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

template <class Op>
const char* decline_tensor_cores(const Op& op) {
  return keeps_drafts(op) ? decline_drafts(op) : why_no_tensor_cores(op);
}

#if POLYKERN_GPU
template <class Op>
void run_mixed(const Op& op, const Context& context, Workspace& workspace) {
  using enum kda::Products;
  run_pass<true>(op, context, workspace, [&](const kda::Forward& pass, const Context&, Workspace&) {
    kda::forward_mixed(why_no_tensor_cores(op) ? float32 : tensor_cores, pass, context, workspace);
  });
}
#endif

template <kda::Products products, class Pass>
void run_chunked(const Pass& pass, const Context& context, Workspace& workspace) {
  kda::run_chunked(products, pass, context, workspace);
}

// clang-format off
#define POLYKERN_CHUNKED_AND_CPU_KERNELS                                \
  POLYKERN_GPU_KERNEL("gpu_tensor_cores", decline_tensor_cores<Op>,     \
                      run_chunked<kda::Products::tensor_cores>)         \
  POLYKERN_GPU_KERNEL("gpu_portable", decline_drafts<Op>,               \
                      run_chunked<kda::Products::float32>)              \
  POLYKERN_CPU_KERNELS(kda::run_cpu)

template <class Op>
Kernels<Op> forward_kernels() {
  static constexpr Kernel<Op> table[] = {
#if POLYKERN_GPU
      {"gpu_mixed", true, decline_mixed<Op>, run_mixed<Op>},
#endif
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
  check_inputs(op, op.valid, checks);
  check_state_indices(checks, op.state_indices, op.state);
  check_draft_indices(op, checks);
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
