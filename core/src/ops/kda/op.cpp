#include <cmath>
#include <unordered_set>

#include "ops/kda/kernels.h"
#include "runtime/denormals.h"
#include "runtime/kernel.h"

namespace polykern {
namespace {

/// The sizes that a call's tensors must agree on.
class KdaChecks {
 public:
  KdaChecks(const KdaInputs& op, const TensorView& valid, const Checks& checks)
      : op_(op), checks_(checks) {
    check_tokens();
    check_gate();
    if (op.scale && !std::isfinite(*op.scale)) {
      checks.fail(&op.scale, "must be finite, got ", *op.scale);
    }
    sequences =
        check_sequences(checks, op.q, op.q.size(-4), op.q.size(-3), op.cu_seqlens, valid).count;
  }

  void states(const TensorView& view, int64_t count) const {
    const int64_t heads = op_.v.size(-2), keys = op_.q.size(-1), values = op_.v.size(-1);
    if (op_.state_v_first) {
      checks_.shape(view, {count, heads, values, keys}, "[N,HV,V,K]");
    } else {
      checks_.shape(view, {count, heads, keys, values}, "[N,HV,K,V]");
    }
    checks_.dtype(view, accumulator_of(op_.q.dtype));
  }

  int64_t sequences;

 private:
  /// The shape is q's axes before the heads, and then `last`.
  template <class... Sizes>
  void per_token(const TensorView& view, const char* meaning, Sizes... last) const {
    if (op_.q.rank == 3) return checks_.shape(view, {op_.q.size(0), last...}, meaning);
    checks_.shape(view, {op_.q.size(0), op_.q.size(1), last...}, meaning);
  }

  void check_tokens() const {
    checks_.rank(op_.q, op_.cu_seqlens ? 3 : 4, 4, "[B,T,H,K], or [total,H,K] with cu_seqlens");
    checks_.floating(op_.q);
    checks_.like(op_.k, op_.q);
    checks_.rank(op_.v, op_.q.rank, op_.q.rank, "[B,T,HV,V], with as many axes as q");
    checks_.same_dtype(op_.v, op_.q);
    const int64_t heads = op_.q.size(-2), value_heads = op_.v.size(-2);
    per_token(op_.v, "[B,T,HV,V]", value_heads, op_.v.size(-1));
    if (value_heads < heads || (heads ? value_heads % heads : value_heads) != 0) {
      checks_.fail(&op_.v, "must have a multiple of q's ", heads, " heads, got ", value_heads);
    }
    if (value_heads > 1 << 20) {
      checks_.fail(&op_.v, "must have at most ", 1 << 20, " heads, got ", value_heads);
    }
    for (const TensorView* view : {&op_.q, &op_.v}) {
      if (view->size(-1) <= kKdaMaxHeadSize) continue;
      checks_.fail(view, "must have a head size of at most ", kKdaMaxHeadSize, ", got ",
                   view->size(-1));
    }
    checks_.floating(op_.beta);
    per_token(op_.beta, "[B,T,HV]", value_heads);
  }

  void check_gate() const {
    const int64_t heads = op_.v.size(-2), keys = op_.q.size(-1);
    checks_.floating(op_.g);
    checks_.rank(op_.g, op_.q.rank - 1, op_.q.rank, "[B,T,HV,K] or [B,T,HV]");
    if (op_.g.rank == op_.q.rank) {
      per_token(op_.g, "[B,T,HV,K]", heads, keys);
      checks_.shape(op_.dt_bias, {heads * keys}, "[HV*K]");
    } else {
      per_token(op_.g, "[B,T,HV]", heads);
      checks_.shape(op_.dt_bias, {heads}, "[HV]");
    }
    checks_.shape(op_.A_log, {heads}, "[HV]");
    checks_.between(&op_.gate, op_.gate, kKdaGateLog, kKdaGateSigmoid);
    for (const TensorView* view : {&op_.A_log, &op_.dt_bias}) {
      checks_.floating(*view);
      if (*view && op_.gate == kKdaGateLog) {
        checks_.fail(view, "must be None when gate is 'log', got a tensor");
      }
    }

    const std::optional<double>& bound = op_.lower_bound;
    if (op_.gate != kKdaGateSigmoid) {
      if (bound) checks_.fail(&bound, "must be None unless gate is 'sigmoid', got ", *bound);
    } else if (!bound) {
      checks_.fail(&bound, "must be given when gate is 'sigmoid', got None");
    } else if (!(*bound <= 0) || std::isinf(static_cast<float>(*bound))) {
      checks_.fail(&bound, "must be finite and at most 0, got ", *bound);
    }
  }

  const KdaInputs& op_;
  const Checks& checks_;
};

void check_state_indices(const KdaDecode& op, const Checks& checks) {
  const auto host = checks.indices(op.state_indices);
  if (!host) return;
  const Strided<1> indices(host->view);
  std::unordered_set<int64_t> seen;
  for (int64_t i = 0; i < op.state_indices.size(0); ++i) {
    const int64_t row = indices.integer(i);
    if (row < -1 || row >= op.state.size(0)) {
      checks.fail(&op.state_indices, "must be -1 or one of the ", op.state.size(0),
                  " rows of state, got ", row, " at index ", i);
    }
    if (row >= 0 && !seen.insert(row).second) {
      checks.fail(&op.state_indices, "must be distinct, got ", row, " twice");
    }
  }
}

template <class Op>
using PassOf = std::conditional_t<std::is_same_v<Op, KdaBackward>, kda::Backward, kda::Forward>;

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
  if (const double gate = kda::greatest_gate(PassOf<Op>(copy), checks.context()); gate > 0) {
    checks.fail(&op.g, "must be at most 0 when gate is 'log', got ", gate,
                ". For raw gates, pass gate='softplus' or 'sigmoid'.");
  }
}

template <class Op>
struct Entries {
  static PassOf<Op> on_gpu(const Op& op, const Context& context) {
    PassOf<Op> pass(op);
    pass.faults = Faults::of<Op>(context);
    return pass;
  }

  template <Isa isa>
  static void cpu(const Op& op, const Context& context, Workspace& workspace) {
    const FlushDenormals flushing;
    if constexpr (std::is_same_v<Op, KdaBackward>) {
      kda::backward_cpu<isa>(kda::Backward(op), context, workspace);
    } else {
      kda::forward_cpu<isa>(kda::Forward(op), context, workspace);
    }
  }

  template <kda::Products products>
  static void chunked(const Op& op, const Context& context, Workspace& workspace) {
    kda::run_chunked(products, on_gpu(op, context), context, workspace);
  }

  static void recurrent(const Op& op, const Context& context, Workspace& workspace) {
    kda::forward_recurrent(on_gpu(op, context), context, workspace);
  }

  static const char* decline_recurrent(const Op& op) {
    const Sequences batch(op.q.size(-4), op.q.size(-3), op.cu_seqlens, {});
    return batch.rows * batch.length > 16 * batch.count ? "sequences average over 16 tokens"
                                                        : nullptr;
  }

  static const char* decline_tensor_cores(const Op& op) {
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
};

#define POLYKERN_KDA_CHUNKED_AND_CPU_KERNELS(Op)                                  \
  POLYKERN_GPU_KERNEL("gpu_tensor_cores", Entries<Op>::decline_tensor_cores,      \
                      Entries<Op>::template chunked<kda::Products::tensor_cores>) \
  POLYKERN_GPU_KERNEL("gpu_portable", nullptr,                                    \
                      Entries<Op>::template chunked<kda::Products::float32>)      \
  POLYKERN_CPU_KERNELS(Entries<Op>::template cpu)

template <class Op>
Kernels<Op> forward_kernels() {
  static constexpr Kernel<Op> table[] = {
      POLYKERN_GPU_KERNEL("gpu_recurrent", Entries<Op>::decline_recurrent, Entries<Op>::recurrent)
          POLYKERN_KDA_CHUNKED_AND_CPU_KERNELS(Op)};
  return table;
}

}  // namespace

template <>
void check(const Kda& op, Checks& checks) {
  const KdaChecks sizes(op, op.valid, checks);
  sizes.states(op.initial_state, sizes.sequences);
  sizes.states(op.final_state, sizes.sequences);
  checks.like(op.out, op.v);
  check_log_gates(op, checks);
}

template <>
void check(const KdaDecode& op, Checks& checks) {
  const KdaChecks sizes(op, {}, checks);
  checks.rank(op.state, 4, 4, "[N,HV,K,V]");
  sizes.states(op.state, op.state_indices ? op.state.size(0) : sizes.sequences);
  checks.integer(op.state_indices);
  checks.shape(op.state_indices, {sizes.sequences}, "[N]");
  check_state_indices(op, checks);
  checks.like(op.out, op.v);
  check_log_gates(op, checks);
}

template <>
void check(const KdaBackward& op, Checks& checks) {
  const KdaChecks sizes(op, op.valid, checks);
  sizes.states(op.initial_state, sizes.sequences);
  sizes.states(op.grad_final_state, sizes.sequences);
  sizes.states(op.grad_initial_state, sizes.sequences);
  checks.like(op.grad_out, op.v);
  checks.like(op.grad_q, op.q);
  checks.like(op.grad_k, op.k);
  checks.like(op.grad_v, op.v);
  checks.like(op.grad_g, op.g);
  checks.like(op.grad_beta, op.beta);
  for (const auto& [grad, input] :
       {std::pair{&op.grad_A_log, &op.A_log}, {&op.grad_dt_bias, &op.dt_bias}}) {
    checks.together(*grad, *input);
    checks.like(*grad, *input);
  }
  check_log_gates(op, checks);
}

template <>
Kernels<Kda> kernels() {
  return forward_kernels<Kda>();
}

template <>
Kernels<KdaDecode> kernels() {
  return forward_kernels<KdaDecode>();
}

template <>
Kernels<KdaBackward> kernels() {
  static constexpr Kernel<KdaBackward> table[] = {
      POLYKERN_KDA_CHUNKED_AND_CPU_KERNELS(KdaBackward)};
  return table;
}

template class Plan<Kda>;
template class Plan<KdaDecode>;
template class Plan<KdaBackward>;

}  // namespace polykern
