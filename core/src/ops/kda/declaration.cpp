#include "polykern/ops/kda.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace {

struct Shapes {
  Size B, N;
  Axes state;
};

Shapes declare_inputs(const KdaInputs& op, Declaration& declare) {
  const Size B("B"), T("T"), H("H"), K("K"), HV("HV"), V("V");
  const Axis rows = batch_axis(B, op.q, 4, op.cu_seqlens);
  declare.tensor(op.q, kFloat, {rows, T, H, K})
      .spelled("[B,T,H,K], or [total,H,K] with cu_seqlens");
  limit_head_size(declare, op.q, K, kKdaMaxHeadSize);
  declare.like(op.k, op.q);
  declare.tensor(op.v, same_as(op.q), {rows, T, HV, V})
      .spelled("[B,T,HV,V], with as many axes as q");
  declare.require(op.v, H <= HV && HV % H == 0, "must have a multiple of q's {} heads, got {}",
                  {H, HV});
  declare.require(op.v, HV <= 1 << 20, "must have at most 2^20 heads, got {}", {HV});
  limit_head_size(declare, op.v, V, kKdaMaxHeadSize);
  declare.tensor(op.beta, kFloat, {rows, T, HV});

  const Expression by_channel = rank_of(op.q) <= rank_of(op.g);
  declare.tensor(op.g, kFloat, {rows, T, HV, when(by_channel, K)})
      .spelled("[B,T,HV,K] or [B,T,HV]");
  declare.tensor(op.dt_bias, kFloat, {either(by_channel, HV * K, HV)});
  declare.tensor(op.A_log, kFloat, {HV});
  declare.between(op.gate, kKdaGateLog, kKdaGateSigmoid);

  const Size N = declare_packing(declare, op.cu_seqlens, op.q, B);
  const Expression v_first = field(op.state_v_first);
  return {B, N, {N, HV, either(v_first, V, K), either(v_first, K, V)}};
}

template <class Op>
Shapes declare_whole_sequences(const Op& op, Declaration& declare) {
  const Shapes shapes = declare_inputs(op, declare);
  declare_padding(declare, op.valid, shapes.B, given(op.cu_seqlens));
  declare.tensor(op.initial_state, accumulator_of(op.q), shapes.state);
  return shapes;
}

}  // namespace

POLYKERN_DECLARE(Kda) {
  const Shapes shapes = declare_whole_sequences(op, declare);
  declare.like(op.out, op.v);
  declare.tensor(op.final_state, accumulator_of(op.q), shapes.state);
}

POLYKERN_DECLARE(KdaDecode) {
  const Shapes shapes = declare_inputs(op, declare);
  Axes pool = shapes.state;
  pool.front() = Size("N", either(given(op.state_indices), axis_of(op.state, 0), shapes.N));
  declare_padding(declare, op.valid, shapes.B, given(op.cu_seqlens));
  declare.tensor(op.state, accumulator_of(op.q), pool).spelled("[N,HV,K,V]").updated();
  declare.tensor(op.state_indices, kIndex, {shapes.N});
  const Size D("D");
  declare.require(op.draft_indices, given(op.state_indices) || !given(op.draft_indices),
                  "must be None unless state_indices is given, got a tensor");
  declare.tensor(op.draft_indices, kIndex, {shapes.N, D});
  declare.require(op.draft_indices, !given(op.draft_indices) || D <= kKdaMaxDrafts,
                  "must have at most {} rows for each sequence, got {}", {kKdaMaxDrafts, D});
  declare.like(op.out, op.v);
}

POLYKERN_DECLARE(KdaBackward) {
  const Shapes shapes = declare_whole_sequences(op, declare);
  declare.like(op.grad_out, op.v);
  declare.tensor(op.grad_final_state, accumulator_of(op.q), shapes.state);
  declare.like(op.grad_q, op.q);
  declare.like(op.grad_k, op.k);
  declare.like(op.grad_v, op.v);
  declare.like(op.grad_g, op.g);
  declare.like(op.grad_beta, op.beta);
  declare.together(op.grad_A_log, op.A_log);
  declare.like(op.grad_A_log, op.A_log);
  declare.together(op.grad_dt_bias, op.dt_bias);
  declare.like(op.grad_dt_bias, op.dt_bias);
  declare.tensor(op.grad_initial_state, accumulator_of(op.q), shapes.state)
      .made_like(op.initial_state);
}

}  // namespace polykern
