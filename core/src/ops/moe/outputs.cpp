#include "runtime/outputs.h"

#include <algorithm>

#include "polykern/ops/moe.h"

namespace polykern {
namespace {

template <class Op>
void describe_placement(const Outputs& outputs, Op& op, int64_t experts, int64_t k, bool padded) {
  const int64_t tokens = op.x.size(-2);
  k = std::max<int64_t>(k, 0), experts = std::clamp<int64_t>(experts, 0, kMoeMaxExperts);
  const int64_t rows = op.capacity && padded
                           ? experts * std::clamp<int64_t>(*op.capacity, 0, INT32_MAX)
                           : tokens * k;
  outputs.dense(op.y, op.x.dtype, {rows, op.x.size(-1)});
  outputs.dense(op.rows, DType::int32, {tokens, k});
  outputs.dense(op.offsets, DType::int32, {experts + 1});
}

}  // namespace

template <>
void describe_outputs(MoeDispatch& op) {
  const Outputs outputs(op.x);
  const int64_t tokens = op.x.size(-2), k = std::min<int64_t>(op.k, kMoeMaxExperts);
  describe_placement(outputs, op, op.gates.size(-1), k, op.padded);
  outputs.dense(op.weights, op.gates.dtype, {tokens, k});
  outputs.like(op.experts, op.rows);
  outputs.if_wanted(op.rows_by_choice, DType::int32, {k, tokens});
  outputs.if_wanted(op.choice_ends, DType::int64, {op.gates.size(-1)});
}

template <>
void describe_outputs(MoeDispatchBackward& op) {
  const Outputs outputs(op.grad_y);
  outputs.dense(op.grad_x, op.grad_y.dtype, {op.gates.size(-2), op.grad_y.size(-1)});
  outputs.like(op.grad_gates, op.gates);
}

template <>
void describe_outputs(MoePermute& op) {
  const Outputs outputs(op.x);
  describe_placement(outputs, op, op.num_experts, op.experts.size(-1), true);
}

template <>
void describe_outputs(MoeCombine& op) {
  const Outputs outputs(op.y);
  outputs.dense(op.out, op.y.dtype, {op.rows.size(-2), op.y.size(-1)});
}

template <>
void describe_outputs(MoeCombineBackward& op) {
  const Outputs outputs(op.y);
  outputs.like(op.grad_y, op.y);
  outputs.like(op.grad_weights, op.weights);
}

}  // namespace polykern
