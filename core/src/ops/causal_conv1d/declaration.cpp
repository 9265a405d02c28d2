#include "polykern/ops/causal_conv1d.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace {

struct Shapes {
  Size B, N;
  Axes state;
};

Shapes declare_inputs(const CausalConv1dInputs& op, Declaration& declare) {
  const Size B("B"), T("T"), C("C"), W("W");
  declare.tensor(op.x, kFloat, {batch_axis(B, op.x, 3, op.cu_seqlens), T, C})
      .spelled("[B,T,C], or [total,C] with cu_seqlens");
  declare.tensor(op.weight, kFloat, {C, W});
  declare.require(op.weight, 1 <= W && W <= kCausalConv1dMaxWidth,
                  "must have a W of 1 to {}, got {}", {kCausalConv1dMaxWidth, W});
  declare.tensor(op.bias, kFloat, {C});
  declare.one_of(op.activation, {int64_t(Activation::none), int64_t(Activation::silu)});
  const Size N = declare_packing(declare, op.cu_seqlens, op.x, B);
  return {B, N, {N, Size("W-1", either(W == 0, 0, W - 1)), C}};
}

template <class Op>
Axes declare_whole_sequences(const Op& op, Declaration& declare) {
  const Shapes shapes = declare_inputs(op, declare);
  declare_padding(declare, op.valid, shapes.B, given(op.cu_seqlens));
  declare.tensor(op.initial_state, same_as(op.x), shapes.state);
  return shapes.state;
}

}  // namespace

POLYKERN_DECLARE(CausalConv1d) {
  const Axes state = declare_whole_sequences(op, declare);
  declare.like(op.y, op.x);
  declare.tensor(op.final_state, same_as(op.x), state);
}

POLYKERN_DECLARE(CausalConv1dDecode) {
  const Shapes shapes = declare_inputs(op, declare);
  Axes pool = shapes.state;
  pool.front() = Size("N", either(given(op.state_indices), axis_of(op.state, 0), shapes.N));
  const Size L("L");
  pool[1] = L;
  declare.tensor(op.state, same_as(op.x), pool).spelled("[N,L,C]").updated();
  declare.require(op.state, axis_of(op.weight, 1) - 1 <= L,
                  "must hold at least W-1 = {} steps, got {}", {axis_of(op.weight, 1) - 1, L});
  declare.tensor(op.state_indices, kIndex, {shapes.N});
  declare.like(op.y, op.x);
}

POLYKERN_DECLARE(CausalConv1dBackward) {
  const Axes state = declare_whole_sequences(op, declare);
  declare.like(op.grad_y, op.x);
  declare.tensor(op.grad_final_state, same_as(op.x), state);
  declare.like(op.grad_x, op.x);
  declare.like(op.grad_weight, op.weight).contiguous();
  declare.like(op.grad_bias, op.bias);
  declare.like(op.grad_initial_state, op.initial_state);
}

}  // namespace polykern
