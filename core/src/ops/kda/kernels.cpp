#include "ops/kda/kernels.h"

#include <cmath>
#include <utility>

namespace polykern::kda {
namespace {

/// A tensor with one number a head, read as though every channel had it.
Strided<4> for_each_channel(TensorView view) {
  view.shape[view.rank] = 1;
  view.strides[view.rank++] = 0;
  return view;
}

bool has_gate_per_head(const KdaInputs& op) { return op.g.rank < op.q.rank; }

Strided<4> gates(const KdaInputs& op, const TensorView& view) {
  return has_gate_per_head(op) ? for_each_channel(view) : Strided<4>(view);
}

Strided<2> biases(const KdaInputs& op, const TensorView& view) {
  Strided<2> tensor(view);
  const int64_t stride = tensor.inner_stride();
  tensor.strides[0] = has_gate_per_head(op) ? stride : stride * op.q.size(-1);
  tensor.strides[1] = has_gate_per_head(op) ? 0 : stride;
  return tensor;
}

Strided<4> states(const KdaInputs& op, const TensorView& view) {
  Strided<4> tensor(view);
  if (op.state_v_first) std::swap(tensor.strides[2], tensor.strides[3]);
  return tensor;
}

}  // namespace

Inputs::Inputs(const KdaInputs& op, const TensorView& initial_state, const TensorView& valid)
    : PooledSequences{{op.q.size(-4), op.q.size(-3), op.cu_seqlens, valid}},
      heads(op.q.size(-2)),
      value_heads(op.v.size(-2)),
      group(heads ? value_heads / heads : 1),
      key_size(op.q.size(-1)),
      value_size(op.v.size(-1)),
      q(op.q),
      k(op.k),
      v(op.v),
      g(gates(op, op.g)),
      initial_state(states(op, initial_state)),
      beta(op.beta),
      log_rate(op.A_log),
      gate_bias(biases(op, op.dt_bias)),
      scale(op.scale.value_or(1 / std::sqrt(greater(key_size, 1)))),
      lower_bound(op.lower_bound.value_or(0)),
      beta_scale(op.beta_scale),
      gate(static_cast<KdaGate>(op.gate)),
      gate_per_head(has_gate_per_head(op)),
      l2norm(op.l2norm),
      beta_sigmoid(op.beta_sigmoid) {}

Forward::Forward(const Kda& op)
    : Inputs(op, op.initial_state, op.valid),
      out(op.out),
      final_state(states(op, op.final_state)),
      in_place(false) {}

Forward::Forward(const KdaDecode& op)
    : Inputs(op, op.state, op.valid), out(op.out), final_state(initial_state), in_place(true) {
  state_indices = op.state_indices;
  pool_size = op.state.size(0);
  draft_indices = op.draft_indices;
  drafts = draft_indices ? op.draft_indices.size(1) : 0;
}

Gradients::Gradients(const KdaBackward& op)
    : out(op.grad_out),
      final_state(states(op, op.grad_final_state)),
      q(op.grad_q),
      k(op.grad_k),
      v(op.grad_v),
      g(gates(op, op.grad_g)),
      beta(for_each_channel(op.grad_beta)),
      initial_state(states(op, op.grad_initial_state)),
      log_rate(op.grad_A_log),
      gate_bias(biases(op, op.grad_dt_bias)) {}

Backward::Backward(const KdaBackward& op) : Inputs(op, op.initial_state, op.valid), grads(op) {}

bool has_aligned_rows(const Strided<4>& tensor) {
  const int64_t strides = tensor.strides[0] | tensor.strides[1] | tensor.strides[2];
  const uintptr_t bytes =
      reinterpret_cast<uintptr_t>(tensor.data) | strides * size_of(tensor.dtype);
  return !tensor ||
         (tensor.inner_stride() == 1 && bytes % 16 == 0 && std::abs(tensor.strides[1]) < 1 << 28);
}

}  // namespace polykern::kda
