#include "runtime/outputs.h"

#include "polykern/ops/wkv.h"

namespace polykern {

template <>
void describe_outputs(Wkv& op) {
  const Outputs outputs(op.k);
  const DType dtype = accumulator_of(op.k.dtype);
  const int64_t rows = op.k.size(-3), channels = op.k.size(-1);
  outputs.like(op.y, op.k);
  outputs.dense(op.final_state, dtype, {count_sequences(rows, op.cu_seqlens), 3, channels});
  outputs.dense(op.checkpoints, dtype, {rows, op.k.size(-2) / kWkvCheckpointSteps, 4, channels});
}

template <>
void describe_outputs(WkvBackward& op) {
  const Outputs outputs(op.k);
  outputs.like(op.grad_time_decay, op.time_decay);
  outputs.like(op.grad_time_first, op.time_first);
  outputs.like(op.grad_k, op.k);
  outputs.like(op.grad_v, op.v);
  outputs.like(op.grad_state, op.state);
}

}  // namespace polykern
