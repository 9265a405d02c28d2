#include "ops/attention/kernels.h"

#include <cmath>

namespace polykern::attention {
namespace {

const TensorView kAbsent;

int64_t reach(const std::optional<int64_t>& window) {
  return window && *window >= 0 ? lesser(*window, Inputs::kUnbounded) : Inputs::kUnbounded;
}

}  // namespace

int64_t cache_capacity(const AttentionDecode& op) {
  if (!op.block_table) return op.k_cache.size(1);
  return op.k_cache.size(0) ? op.k_cache.size(1) * op.block_table.size(1) : 0;
}

Inputs::Inputs(const AttentionScoring& op, const TensorView& k, const TensorView& v,
               int64_t key_length, const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k)
    : query_sequences(op.q.size(-4), op.q.size(-3), cu_seqlens_q, kAbsent),
      key_sequences(op.q.size(-4), key_length, cu_seqlens_k, op.valid),
      heads(op.q.size(-2)),
      key_heads(k.size(-2)),
      group(key_heads ? heads / key_heads : 1),
      size(op.q.size(-1)),
      value_size(v.size(-1)),
      q(op.q),
      k(k),
      v(v),
      mask(kAbsent),
      alibi_slopes(op.alibi_slopes),
      seed(kAbsent),
      scale(op.scale.value_or(1 / std::sqrt(greater(size, 1)))),
      softcap(op.softcap),
      left(reach(op.window_left)),
      right(reach(op.window_right)),
      cache_seqlens(kAbsent),
      block_table(kAbsent),
      pages(k.size(-4)) {}

Inputs::Inputs(const AttentionInputs& op)
    : Inputs(op, op.k, op.v, op.k.size(-3), op.cu_seqlens_q, op.cu_seqlens_k) {
  mask = op.mask;
  seed = op.seed;
  dropout = op.dropout;
  fixed_seed = op.fixed_seed;
  top_left = op.top_left;
  deterministic = op.deterministic;
  if (op.causal) right = 0;
}

Inputs::Inputs(const AttentionDecode& op)
    : Inputs(op, op.k_cache, op.v_cache, cache_capacity(op), kAbsent, kAbsent) {
  if (op.causal) right = 0;
  cache_seqlens = op.cache_seqlens;
  block_table = op.block_table;
  page_size = op.k_cache.size(1);
  appended = op.k ? op.k.size(1) : 0;
}

Forward::Forward(const Attention& op)
    : Inputs(op), out(op.out), new_k(kAbsent), new_v(kAbsent), lse(op.lse), lse_rest(op.lse_rest) {}

Forward::Forward(const AttentionDecode& op)
    : Inputs(op), out(op.out), new_k(op.k), new_v(op.v), lse(op.lse), lse_rest(kAbsent) {}

Backward::Backward(const AttentionBackward& op)
    : Inputs(op),
      out(op.out),
      grad_out(op.grad_out),
      grad_q(op.grad_q),
      grad_k(op.grad_k),
      grad_v(op.grad_v),
      lse(op.lse),
      lse_rest(op.lse_rest),
      grad_lse(op.grad_lse) {}

}  // namespace polykern::attention
