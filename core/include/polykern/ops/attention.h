#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

inline constexpr int kAttentionMaxHeadSize = 256;

/// How query i scores key j. Its diagonal is key i + Sk - Sq, or key i if `top_left`.
struct AttentionScoring {
  Input q;                      ///< [B,Sq,H,D]. Packed tensors may leave out B.
  OptionalInput alibi_slopes;   ///< [H] or [N,H]. Times the distance from the diagonal, subtracted.
  OptionalInput valid;          ///< [B,2]: the first key and the end of each padded row.
  std::optional<double> scale;  ///< By default 1 / sqrt(D).
  std::optional<int64_t> window_left, window_right;  ///< Keys kept beside the diagonal.
  double softcap = 0;                                ///< If positive, s becomes c tanh(s / c).
  OptionalInput sinks;  ///< [H] scores that join each row's softmax, and have no value.
};

struct AttentionInputs : AttentionScoring {
  Input k, v;          ///< [B,Sk,Hk,D] and [B,Sk,Hk,Dv]. Hk divides H.
  OptionalInput mask;  ///< Broadcasts to [B,H,Sq,Sk]. Boolean, where true keeps, or added.
  OptionalInput cu_seqlens_q, cu_seqlens_k;
  OptionalInput seed;  ///< One integer, which is added to `fixed_seed`.
  bool causal = false, top_left = false;
  double dropout = 0;
  int64_t fixed_seed = 0;
  bool deterministic = false;  ///< The backward pass adds in a fixed order on a GPU too.
  bool mask_needs_grad = false;
};

#define POLYKERN_ATTENTION_OPERATOR(name, ...)                                                  \
  POLYKERN_OPERATOR(name, q, k, v, alibi_slopes, mask, valid, cu_seqlens_q, cu_seqlens_k, seed, \
                    scale, window_left, window_right, softcap, causal, top_left, dropout,       \
                    fixed_seed, deterministic, __VA_ARGS__, sinks, mask_needs_grad)

struct Attention : AttentionInputs {
  using Backward = struct AttentionBackward;

  Output out;               ///< [B,Sq,H,Dv].
  Output lse;               ///< [B,H,Sq], in float32, or float64 beside float64 queries.
  OptionalOutput lse_rest;  ///< What rounding took from lse, for the backward pass.
  /// [N,most pages], for packed sequences whose k and v are [pages,page,Hk,D]. There is then no
  /// backward pass.
  OptionalInput block_table;

  POLYKERN_ATTENTION_OPERATOR("attention", out, lse, lse_rest, block_table)
};

struct AttentionBackward : AttentionInputs {
  Input out, lse, lse_rest, grad_out;
  OptionalInput grad_lse;
  Output grad_q, grad_k, grad_v;
  OptionalOutput grad_sinks;
  OptionalOutput grad_mask;  ///< Contiguous, and only if `mask_needs_grad`.

  POLYKERN_ATTENTION_OPERATOR("attention_backward", out, lse, lse_rest, grad_out, grad_lse, grad_q,
                              grad_k, grad_v, grad_sinks, grad_mask)
};

#undef POLYKERN_ATTENTION_OPERATOR

/// Appends k and v to the caches, and then attends to them. Without k and v the caches are only
/// read, so they may overlap.
struct AttentionDecode : AttentionScoring {
  Output k_cache, v_cache;    ///< [B,Smax,Hk,D], or [pages,page,Hk,D] with `block_table`.
  Input cache_seqlens;        ///< [B]: the tokens that each row has before the append.
  OptionalInput k, v;         ///< [B,T,Hk,D].
  OptionalInput block_table;  ///< [B,most pages].
  bool causal = true;
  Output out, lse;

  POLYKERN_OPERATOR("attention_decode", q, k_cache, v_cache, cache_seqlens, k, v, block_table,
                    valid, alibi_slopes, scale, window_left, window_right, softcap, causal, out,
                    lse, sinks)
};

}  // namespace POLYKERN_PUBLIC polykern
