#include "runtime/outputs.h"

#include "polykern/ops/kda.h"

namespace polykern {

template <>
void describe_outputs(Kda& op) {
  const Outputs outputs(op.q);
  const int64_t keys = op.q.size(-1), values = op.v.size(-1);
  outputs.like(op.out, op.v);
  outputs.dense(op.final_state, accumulator_of(op.q.dtype),
                {count_sequences(op.q.size(-4), op.cu_seqlens), op.v.size(-2),
                 op.state_v_first ? values : keys, op.state_v_first ? keys : values});
}

template <>
void describe_outputs(KdaDecode& op) {
  const Outputs outputs(op.q);
  outputs.like(op.out, op.v);
}

template <>
void describe_outputs(KdaBackward& op) {
  const Outputs outputs(op.q);
  outputs.like(op.grad_q, op.q);
  outputs.like(op.grad_k, op.k);
  outputs.like(op.grad_v, op.v);
  outputs.like(op.grad_g, op.g);
  outputs.like(op.grad_beta, op.beta);
  outputs.like(op.grad_A_log, op.A_log);
  outputs.like(op.grad_dt_bias, op.dt_bias);
  outputs.like(op.grad_initial_state, op.initial_state);
}

}  // namespace polykern
