#include "polykern/ops/wkv.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace {

struct Shapes {
  Size N, C;
  Axes state, checkpoints;
};

Shapes declare_inputs(const WkvInputs& op, Declaration& declare) {
  const Size B("B"), T("T"), C("C");
  declare.tensor(op.k, kFloat, {batch_axis(B, op.k, 3, op.cu_seqlens), T, C})
      .spelled("[B,T,C], or [total,C] with cu_seqlens");
  declare.like(op.v, op.k);
  declare.tensor(op.time_decay, kFloat, {C});
  declare.tensor(op.time_first, kFloat, {C});
  declare_padding(declare, op.valid, B, given(op.cu_seqlens));
  const Size N = declare_packing(declare, op.cu_seqlens, op.k, B);
  const Axes state = {N, 3, C};
  declare.tensor(op.state, accumulator_of(op.k), state);
  return {N, C, state, {B, T / kWkvCheckpointSteps, 4, C}};
}

}  // namespace

POLYKERN_DECLARE(Wkv) {
  const Shapes shapes = declare_inputs(op, declare);
  declare.like(op.y, op.k);
  declare.tensor(op.final_state, accumulator_of(op.k), shapes.state);
  declare.tensor(op.checkpoints, accumulator_of(op.k), shapes.checkpoints).contiguous();
}

POLYKERN_DECLARE(WkvBackward) {
  const Shapes shapes = declare_inputs(op, declare);
  declare.tensor(op.checkpoints, accumulator_of(op.k), shapes.checkpoints).contiguous();
  declare.like(op.grad_y, op.k);
  declare.tensor(op.grad_final_state, accumulator_of(op.k), shapes.state);
  declare.like(op.grad_k, op.k);
  declare.like(op.grad_v, op.v);
  declare.together(op.grad_k, op.grad_v);
  declare.tensor(op.grad_state, accumulator_of(op.k), shapes.state).made_like(op.state);
  const Expression by_row = rank_of(op.grad_time_decay) == 2 && !given(op.cu_seqlens);
  const Axes parameter = {when(by_row, shapes.N), shapes.C};
  declare.tensor(op.grad_time_decay, kFloat, parameter).made_like(op.time_decay);
  declare.tensor(op.grad_time_first, kFloat, parameter).made_like(op.time_first);
}

}  // namespace polykern
