#include "declaration/declaration.h"

#include "polykern/ops/rope.h"

namespace polykern {
namespace {

/// Returns D.
template <class Op>
Size declare_inputs(const Op& op, const Expression& time_major, Declaration& declare) {
  const Size B("B", axis_of(op.q, either(time_major, -3, -4)));
  const Size S("S", axis_of(op.q, either(time_major, -4, -3))), D("D");
  const auto tokens = [&]() -> Axes {
    return {when(time_major || 4 <= rank_of(op.q), either(time_major, S, B)),
            either(time_major, B, S), Size("H"), D};
  };
  declare.tensor(op.q, kFloat, tokens()).spelled("[B,S,H,D] or [total,H,D]");
  declare.tensor(op.k, same_as(op.q), tokens());
  declare.tensor(op.v, same_as(op.q), tokens());

  const Expression R = field(op.rotary_dim);
  declare.require(op.q, given(op.rotary_dim) || D % 2 == 0,
                  "must have an even D unless rotary_dim is given, got {}", {D});
  declare.require(op.rotary_dim, 0 <= R && R <= D && R % 2 == 0,
                  "must be even and between 0 and D = {}, got {}", {D, R});

  const auto rows_of = [&](const TensorView& table) {
    return either(axis_of(table, 0) == 1, 1, B);
  };
  declare.together(op.cos, op.sin);
  declare.tensor(op.cos, kFloat).ranks(2, 3).spelled("[L,W], [B,S,W] or [1,S,W]");
  declare.tensor(op.cos, kFloat, {rows_of(op.cos), S, Size("W")})
      .only_if(rank_of(op.cos) == 3 && !given(op.positions));
  declare.like(op.sin, op.cos);
  declare.tensor(op.positions, kIndex, {when(rank_of(op.positions) == 2, rows_of(op.positions)), S})
      .spelled("[B,S] or [S]");
  return D;
}

template <class Op>
void declare_outputs(const Op& op, Declaration& declare) {
  declare.like(op.q_out, op.q);
  declare.together(op.k, op.k_out);
  declare.like(op.k_out, op.k);
  declare.together(op.v, op.v_out);
  declare.like(op.v_out, op.v);
}

void declare_normed(const NormRopeInputs& op, Declaration& declare) {
  const Size D = declare_inputs(op, 0, declare);
  declare.require(op.q, D <= 1 << 30, "must have a D of at most 2^30 with a norm, got {}", {D});
  declare.tensor(op.q_weight, kFloat, {D});
  declare.tensor(op.k_weight, kFloat, {D});
  declare.tensor(op.v_weight, kFloat, {D});
}

}  // namespace

POLYKERN_DECLARE(Rope) {
  declare_inputs(op, field(op.time_major), declare);
  declare_outputs(op, declare);
}

POLYKERN_DECLARE(NormRope) {
  declare_normed(op, declare);
  declare_outputs(op, declare);
}

POLYKERN_DECLARE(NormRopeBackward) {
  declare_normed(op, declare);
  const auto declare_one = [&](const auto& x, const auto& weight, const auto& grad_out,
                               const auto& grad, const auto& grad_weight) {
    declare.like(grad_out, x);
    declare.together(grad, grad_out);
    declare.like(grad, grad_out);
    declare.like(grad_weight, weight).only_if(given(grad_out));
  };
  declare_one(op.q, op.q_weight, op.grad_q_out, op.grad_q, op.grad_q_weight);
  declare_one(op.k, op.k_weight, op.grad_k_out, op.grad_k, op.grad_k_weight);
  declare_one(op.v, op.v_weight, op.grad_v_out, op.grad_v, op.grad_v_weight);
}

}  // namespace polykern
