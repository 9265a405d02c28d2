"""Attention masks for `attn_implementation="polykern"`.

A mask is the boolean `[B,1,Sq,Sk]` tensor that transformers makes for sdpa, so a model may do
anything with it. If it equals what `pk.attention` can work out from a few numbers, those ride on it
as an attribute, and the kernel never reads it. A tensor derived from it lacks the attribute.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from transformers.masking_utils import sdpa_mask

from polykern._operator import Tensor


class Pattern(NamedTuple):
    """What stands in for a mask: `options`, on only the first `keys` keys."""

    keys: int
    options: dict[str, Any]


def make_mask(
    *, q_offset: Any = 0, kv_offset: int = 0, local_size: int | None = None, **arguments: Any
) -> Tensor | None:
    mask = sdpa_mask(q_offset=q_offset, kv_offset=kv_offset, local_size=local_size, **arguments)
    if mask is None or not mask.numel() or torch.compiler.is_compiling():
        return mask
    # Comparing waits for the device, once for all the layers.
    if mask.is_meta or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return mask
    pattern = _find_pattern(mask[:, 0], int(q_offset) - kv_offset, local_size)
    mask.polykern_pattern = pattern, _version(mask)
    return mask


def pattern_of(mask: Tensor) -> Pattern | None:
    if torch.compiler.is_compiling():
        return None
    pattern, version = getattr(mask, "polykern_pattern", (None, None))
    return pattern if pattern and version == _version(mask) else None


def _version(mask: Tensor) -> int | None:
    return None if mask.is_inference() else int(mask._version)


def _find_pattern(mask: Tensor, diagonal: int, window: int | None) -> Pattern | None:
    rows, queries, keys = mask.shape
    i = torch.arange(queries, device=mask.device)[:, None] + diagonal
    j = torch.arange(keys, device=mask.device)
    seen = mask.any(1)
    first = seen.int().argmax(1)
    valid = torch.stack([first, first + seen.sum(1)], 1)
    padding = ((j >= valid[:, :1]) & (j < valid[:, 1:]))[:, None]

    band = (j <= i) if window is None else (j <= i) & (j > i - window)
    causal = {"causal": True, "window": None if window is None else (window - 1, 0)}
    if 0 <= diagonal + queries <= keys and torch.equal(mask, band & padding):
        return Pattern(diagonal + queries, causal | {"valid": valid})
    if torch.equal(mask, padding.expand_as(mask)):
        return Pattern(keys, {"valid": valid})
    if queries == keys and diagonal == 0:
        # A packed sequence starts where a token does not see the one before.
        starts = torch.nn.functional.pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
        sequence = starts.cumsum(1)
        if torch.equal(mask, band & (sequence[:, :, None] == sequence[:, None])):
            offsets = torch.nn.functional.pad(
                starts.flatten().nonzero()[:, 0], (0, 1), value=rows * keys
            )
            return Pattern(keys, causal | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets})
    return None
