"""`attn_implementation="polykern"`."""

from __future__ import annotations

import inspect
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._hugging_face.masks import pattern_of
from polykern.models._swapping import names_in_forward

_HEAD_SIZES = ("head_dim", "attention_head_size", "qk_head_dim", "v_head_dim")


def is_layer(module: Any) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_in_forward(module)


def why_not(model: Any, layer: Any) -> str | None:
    if not (model._supports_sdpa or model._supports_flash_attn):
        return "the model supports only eager attention"
    if any(getattr(layer, name, 0) > 256 for name in _HEAD_SIZES):
        return "its heads have over 256 channels"
    if "position_bias" in inspect.unwrap(type(layer).forward).__code__.co_varnames:
        return "it learns a bias for the scores, and a mask has no gradient"
    return None


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[B,H,S,D]` tensors, and returns `[B,Sq,H,Dv]`. `s_aux` holds each head's sink."""
    if others.get("position_bias") is not None:
        raise NotImplementedError('attn_implementation="polykern" takes no position_bias')
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any]
    if attention_mask is None:
        # The prefill of a static cache has no mask, and its queries start at key 0.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = {"causal": bool(causal and q.shape[1] > 1), "align": "top_left"}
        if others.get("cu_seq_lens_q") is not None:
            options |= {f"cu_seqlens_{x}": others[f"cu_seq_lens_{x}"] for x in "qk"}
    elif (pattern := pattern_of(attention_mask)) and attention_mask.shape[2:] == (
        q.shape[1],
        k.shape[1],
    ):
        options = pattern.options
        if pattern.keys < k.shape[1]:
            k, v = k[:, : pattern.keys], v[:, : pattern.keys]
    else:
        options = {"mask": attention_mask[..., : k.shape[1]]}

    tokens = q.shape[:2]
    if "cu_seqlens_q" in options:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scoring: dict[str, Any] = {"scale": scaling, "softcap": softcap or 0.0, "dropout": dropout}
    out, lse = pk.attention(q, k, v, **scoring, **options, return_lse=True)
    if s_aux is not None:
        out = out * torch.sigmoid(lse.transpose(-1, -2) - s_aux)[..., None].to(out.dtype)
    return out.view(*tokens, *out.shape[-2:]), None
