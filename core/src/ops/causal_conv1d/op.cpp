#include "ops/causal_conv1d/kernels.h"
#include "runtime/kernel.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace causal_conv1d {

Inputs::Inputs(const CausalConv1dInputs& op, const TensorView& initial_state,
               const TensorView& valid)
    : PooledSequences{{op.x.size(-3), op.x.size(-2), op.cu_seqlens, valid}},
      x(op.x),
      initial_state(initial_state),
      weight(op.weight),
      bias(op.bias),
      channels(op.x.size(-1)),
      width(op.weight.size(1)),
      kept(initial_state ? initial_state.size(1) : width - 1),
      silu(Activation{op.activation} == Activation::silu) {}

Forward::Forward(const CausalConv1d& op)
    : Inputs(op, op.initial_state, op.valid), y(op.y), final_state(op.final_state) {}

Forward::Forward(const CausalConv1dDecode& op)
    : Inputs(op, op.state, {}), y(op.y), final_state(op.state) {
  state_indices = op.state_indices, pool_size = op.state.size(0);
}

Backward::Backward(const CausalConv1dBackward& op)
    : Inputs(op, op.initial_state, op.valid),
      grad_y(op.grad_y),
      grad_final_state(op.grad_final_state),
      grad_x(op.grad_x),
      grad_initial_state(op.grad_initial_state),
      grad_weight(op.grad_weight),
      grad_bias(op.grad_bias) {
  grad_weight.strides[0] = 1;
}

}  // namespace causal_conv1d

template <>
void check(const CausalConv1d& op, Checks& checks) {
  check_sequences(checks, op.x.size(-2), op.cu_seqlens, op.valid);
}

template <>
void check(const CausalConv1dDecode& op, Checks& checks) {
  check_sequences(checks, op.x.size(-2), op.cu_seqlens, {});
  check_state_indices(checks, op.state_indices, op.state);
}

template <>
void check(const CausalConv1dBackward& op, Checks& checks) {
  check_sequences(checks, op.x.size(-2), op.cu_seqlens, op.valid);
}

#define POLYKERN_CONVOLUTION(Op, Pass)    \
  POLYKERN_PASS(Op, causal_conv1d::Pass); \
  POLYKERN_PLAN(Op, "gpu_sliding", causal_conv1d::run_gpu, causal_conv1d::run_cpu)

POLYKERN_CONVOLUTION(CausalConv1d, Forward);
POLYKERN_CONVOLUTION(CausalConv1dDecode, Forward);
POLYKERN_CONVOLUTION(CausalConv1dBackward, Backward);

}  // namespace polykern
