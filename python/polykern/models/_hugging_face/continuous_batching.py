"""Attention under transformers' continuous batching, from its offsets and not from its mask."""

from __future__ import annotations

from typing import Any

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import why_not_now

# Before transformers 5.23, the first is named as the second.
_NAMES = ("sdpa", "paged|sdpa", "paged|eager")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _kind_of(layer: Any) -> str:
    if kinds := getattr(layer.config, "layer_types", None):
        return str(kinds[layer.layer_idx])
    return _FULL if getattr(layer.config, "sliding_window", None) is None else _SLIDING


def serves(name: str | None, layer: Any, q: Tensor, v: Tensor, keywords: dict[str, Any]) -> bool:
    return (
        name in _NAMES
        and hasattr(layer, "layer_idx")
        and _kind_of(layer) in (_FULL, _SLIDING)
        and keywords.get("position_bias") is None
        and max(q.shape[3], v.shape[3]) <= 256
        and not why_not_now(q, v)
    )


def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Takes `[1,H,S,D]` tensors, and returns `[1,Sq,H,Dv]`."""
    kind, offsets = _kind_of(layer), keywords["cu_seq_lens_k"]
    if (cache := keywords.get("cache")) is None:  # The layer has updated it.
        k, v = k[0].transpose(0, 1), v[0].transpose(0, 1)
    else:
        k, v = cache.update(k, v, layer.layer_idx, keywords["read_index"], keywords["write_index"])
    return pk.attention(
        q[0].transpose(0, 1),
        k,
        v,
        causal=True,
        scale=keywords.get("scaling"),
        window=(layer.config.sliding_window - 1, 0) if kind == _SLIDING else None,
        softcap=keywords.get("softcap") or 0.0,
        sinks=getattr(layer, "sinks", None),
        cu_seqlens_q=keywords["cu_seq_lens_q"],
        cu_seqlens_k=offsets[kind] if isinstance(offsets, dict) else offsets,
    )[None]
