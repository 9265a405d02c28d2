#include "runtime/outputs.h"

#include "polykern/ops/attention.h"

namespace polykern {
namespace {

template <class Op>
void describe_results(const Outputs& outputs, Op& op, const TensorView& v) {
  const TensorView& q = op.q;
  outputs.rows_like(op.out, q.dtype, q, v.size(-1));
  if (q.rank == 3) return outputs.dense(op.lse, accumulator_of(q.dtype), {q.size(-2), q.size(-3)});
  outputs.dense(op.lse, accumulator_of(q.dtype), {q.size(-4), q.size(-2), q.size(-3)});
}

}  // namespace

template <>
void describe_outputs(Attention& op) {
  const Outputs outputs(op.q);
  describe_results(outputs, op, op.v);
  outputs.like(op.lse_rest, op.lse);
}

template <>
void describe_outputs(AttentionBackward& op) {
  const Outputs outputs(op.q);
  outputs.like(op.grad_q, op.q);
  outputs.like(op.grad_k, op.k);
  outputs.like(op.grad_v, op.v);
}

template <>
void describe_outputs(AttentionDecode& op) {
  const Outputs outputs(op.q);
  describe_results(outputs, op, op.v_cache);
}

}  // namespace polykern
