#include "polykern/ops/attention.h"
#include "runtime/sequence_checks.h"

namespace polykern {
namespace {

struct Sizes {
  Size B{"B"}, Sq{"Sq"}, H{"H"}, D{"D"}, Sk{"Sk"}, Hk{"Hk"}, Dv{"Dv"};
};

struct Results {
  Axes out, lse;
};

/// What follows once q, k and v have given the sizes. There are N sequences.
Results declare_scoring(const AttentionScoring& op, const TensorView& k, const TensorView& v,
                        const Sizes& sizes, const Axis& rows, const Size& N, Declaration& declare) {
  const auto& [B, Sq, H, D, Sk, Hk, Dv] = sizes;
  declare.require(k, Hk <= H && H % Hk == 0,
                  "must have a number of heads that divides q's {}, got {}", {H, Hk});
  limit_head_size(declare, op.q, D, kAttentionMaxHeadSize);
  limit_head_size(declare, v, Dv, kAttentionMaxHeadSize);
  declare.tensor(op.alibi_slopes, kFloat, {when(rank_of(op.alibi_slopes) == 2, N), H});
  declare.tensor(op.sinks, kFloat, {H});
  return {{rows, Sq, H, Dv}, {rows, H, Sq}};
}

Results declare_inputs(const AttentionInputs& op, const OptionalInput* block_table,
                       Declaration& declare) {
  const Sizes sizes;
  const auto& [B, Sq, H, D, Sk, Hk, Dv] = sizes;
  const Axis rows = batch_axis(B, op.q, 4, op.cu_seqlens_q);
  declare.together(op.cu_seqlens_q, op.cu_seqlens_k);
  declare.tensor(op.q, kFloat, {rows, Sq, H, D})
      .spelled("[B,Sq,H,D], or [total,H,D] with cu_seqlens_q");
  const Expression paged = block_table ? given(*block_table) : Expression(0);
  const Axis blocks = when(paged || rows.count, either(paged, Size("pages", axis_of(op.k, 0)), B));
  if (block_table)
    declare.require(*block_table, !paged || given(op.cu_seqlens_q),
                    "must be None unless cu_seqlens_q is given, got a tensor");
  declare.tensor(op.k, same_as(op.q), {blocks, Sk, Hk, D})
      .spelled("[B,Sk,Hk,D], with as many axes as q, or [pages,page,Hk,D] with block_table");
  declare.tensor(op.v, same_as(op.q), {blocks, Sk, Hk, Dv})
      .spelled("[B,Sk,Hk,Dv], with as many axes as k");
  const Size N = declare_packing(declare, op.cu_seqlens_q, op.q, B);
  declare.tensor(op.cu_seqlens_k, kIndex, {N + 1});
  if (block_table) declare.tensor(*block_table, kIndex, {N, Size("most pages")});
  declare_padding(declare, op.valid, B, given(op.cu_seqlens_q));
  declare.tensor(op.seed, kIndex);
  return declare_scoring(op, op.k, op.v, sizes, rows, N, declare);
}

}  // namespace

POLYKERN_DECLARE(Attention) {
  const Results results = declare_inputs(op, &op.block_table, declare);
  declare.tensor(op.out, same_as(op.q), results.out);
  declare.tensor(op.lse, accumulator_of(op.q), results.lse);
  declare.tensor(op.lse_rest, accumulator_of(op.q), results.lse);
}

POLYKERN_DECLARE(AttentionBackward) {
  const Results results = declare_inputs(op, nullptr, declare);
  declare.tensor(op.out, same_as(op.q), results.out);
  declare.tensor(op.grad_out, same_as(op.q), results.out);
  declare.tensor(op.lse, accumulator_of(op.q), results.lse);
  declare.tensor(op.lse_rest, accumulator_of(op.q), results.lse);
  declare.tensor(op.grad_lse, accumulator_of(op.q), results.lse);
  declare.like(op.grad_q, op.q);
  declare.like(op.grad_k, op.k);
  declare.like(op.grad_v, op.v);
  declare.like(op.grad_sinks, op.sinks);
  declare.like(op.grad_mask, op.mask).contiguous().only_if(field(op.mask_needs_grad));
}

POLYKERN_DECLARE(AttentionDecode) {
  const Sizes sizes;
  const auto& [B, Sq, H, D, Sk, Hk, Dv] = sizes;
  const Size T("T"), pages("pages", axis_of(op.k_cache, 0));
  const Expression blocks = either(given(op.block_table), pages, B);
  declare.tensor(op.q, kFloat, {B, Sq, H, D});
  declare.tensor(op.k_cache, same_as(op.q), {blocks, Sk, Hk, D})
      .spelled("[B,Smax,Hk,D], or [pages,page,Hk,D] with block_table")
      .updated();
  declare.tensor(op.v_cache, same_as(op.q), {blocks, Sk, Hk, Dv})
      .spelled("[B,Smax,Hk,Dv], or [pages,page,Hk,Dv] with block_table")
      .updated();
  const Results results = declare_scoring(op, op.k_cache, op.v_cache, sizes, B, B, declare);
  declare.together(op.k, op.v);
  declare.tensor(op.k, same_as(op.q), {B, T, Hk, D});
  declare.tensor(op.v, same_as(op.q), {B, T, Hk, Dv});
  declare.tensor(op.cache_seqlens, kIndex, {B});
  declare.tensor(op.block_table, kIndex, {B, Size("most pages")});
  declare_padding(declare, op.valid, B, false);
  declare.tensor(op.out, same_as(op.q), results.out);
  declare.tensor(op.lse, accumulator_of(op.q), results.lse);
}

}  // namespace polykern
