#include "ops/attention/kernels.h"

#include <cmath>

namespace polykern::attention {
namespace {

const TensorView kAbsent;

int64_t reach(const std::optional<int64_t>& window) {
  return window && *window >= 0 ? lesser(*window, Inputs::kUnbounded) : Inputs::kUnbounded;
}

}  // namespace

int64_t cache_capacity(const TensorView& cache, const TensorView& block_table) {
  if (!block_table) return cache.size(1);
  return cache.size(0) ? cache.size(1) * block_table.size(1) : 0;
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
      sinks(op.sinks),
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
    : Inputs(op, op.k_cache, op.v_cache, cache_capacity(op.k_cache, op.block_table), kAbsent,
             kAbsent) {
  if (op.causal) right = 0;
  cache_seqlens = op.cache_seqlens;
  block_table = op.block_table;
  page_size = op.k_cache.size(1);
  capacity = key_sequences.length;
  appended = op.k ? op.k.size(1) : 0;
}

Forward::Forward(const Attention& op)
    : Inputs(op), out(op.out), new_k(kAbsent), new_v(kAbsent), lse(op.lse), lse_rest(op.lse_rest) {
  if (!op.block_table) return;
  block_table = op.block_table;
  page_size = op.k.size(1);
  capacity = cache_capacity(op.k, op.block_table);
  // Sequences may share pages, so the cache's size does not bound the offsets.
  key_sequences.length = kUnbounded;
}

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
      grad_lse(op.grad_lse),
      grad_sinks(op.grad_sinks),
      grad_mask(op.mask_needs_grad ? op.grad_mask : kAbsent) {
  grad_mask.strides[0] = 1;
  for (int axis = 0; axis < 4; ++axis)
    mask_shape[axis] = grad_mask ? op.grad_mask.size(axis - 4) : 0;
}

}  // namespace polykern::attention
