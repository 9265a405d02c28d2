"""Attention that never holds the matrix of scores."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._dispatch import shim_for
from polykern._operator import Call, Operator, Settings, Tensor, Tensors

_ALIGNMENTS = ("bottom_right", "top_left")
_Window = tuple[int | None, int | None]


class AttentionResult(NamedTuple):
    out: Tensor
    lse: Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    align: str = "bottom_right",
    scale: float | None = None,
    window: _Window | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    valid: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q k^T) v` for each head.

    Args:
        q: `[B,Sq,H,D]`, or `[total,H,D]` or `[1,total,H,D]` when packed. D is at most 256.
        k: `[B,Sk,Hk,D]`, where Hk divides H.
        v: `[B,Sk,Hk,Dv]`. Dv is at most 256.
        causal: Hide the keys after each query's diagonal.
        align: Query i's diagonal is key `i + Sk - Sq`, or key i with "top_left".
        scale: `D ** -0.5` by default.
        window: How many keys to keep left and right of the diagonal. None or -1 is unbounded.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]` or `[B,H]`. Times the distance from the diagonal, it is subtracted.
        sinks: `[H]` scores that join each row's softmax and have no value. They have a gradient.
        mask: Broadcasts to `[B,H,Sq,Sk]`. Boolean, where True keeps, or added to the scores, and
            then it has a gradient.
        valid: `[B,2]`, the first key and the end of each padded row.
        dropout: The share of weights to drop.
        seed: An int or a tensor of one, which fixes dropout's mask. By default it is drawn from
            the framework's generator.
        cu_seqlens_q: `[N+1]` offsets of packed sequences.
        cu_seqlens_k: The same for k and v.
        block_table: `[N,most pages]`, each packed sequence's pages of k and v, which are then
            `[pages,page,Hk,D]`. A page is any multiple of 16 tokens. The call has no gradient.
        max_seqlen_q: An upper bound that can only help speed. Today's kernels don't need it.
        max_seqlen_k: Likewise.
        deterministic: Ask for the same bits from every backward pass, as the framework's own
            setting and `FLASH_ATTENTION_DETERMINISTIC=1` also do. The CPU always gives them.
        return_lse: Also return the log of each row's sum of exponentials, `[B,H,Sq]`.

    Returns:
        `out`, which is `[B,Sq,H,Dv]`, or `(out, lse)`. Both carry gradients. A row with no keys
        gives 0, and an `lse` of -inf or of its sink.
    """
    if not isinstance(align, str) or align not in _ALIGNMENTS:
        raise ValueError(f"attention: align must be one of {_ALIGNMENTS}, got {align!r}")
    check_scalars("attention", dropout=dropout, return_lse=return_lse)
    seed_tensor = None
    if seed is None:
        seed, seed_tensor = 0, shim_for(ATTENTION, q).random_seed(q) if dropout else None
    elif isinstance(seed, shim_for(ATTENTION, q).tensor_types):
        seed, seed_tensor = 0, seed
    left, right = window_sides("attention", window)
    call: Callable[..., Tensors] = ATTENTION.call
    if block_table is not None:
        call = partial(PAGED.call, block_table=block_table)
    out, lse, _ = call(
        q=q,
        k=k,
        v=v,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        mask=mask,
        valid=valid,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seed=seed_tensor,
        scale=scale,
        window_left=left,
        window_right=right,
        softcap=softcap,
        causal=causal,
        top_left=align == "top_left",
        dropout=dropout,
        fixed_seed=seed,
        deterministic=deterministic,
        mask_needs_grad=mask is not None and _is_learnt(mask, q),
    )
    return AttentionResult(out, lse) if return_lse else out


def _is_learnt(mask: Tensor, q: Tensor) -> bool:
    shim = shim_for(ATTENTION, q)
    # Paddle lets a boolean tensor ask for a gradient too.
    return shim.needs_grad(mask) and "float" in shim.dtype(mask)


def attention_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    valid: Tensor | None = None,
    scale: float | None = None,
    window: _Window | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to them causally. It has no gradient.

    Args:
        q: `[B,Sq,H,D]`. The last query's diagonal is the last key.
        k_cache: `[B,Smax,Hk,D]`, or `[pages,page,Hk,D]` with `block_table`.
        v_cache: Likewise, with Dv channels.
        cache_seqlens: `[B]`, the tokens that each row has before the append. It is not changed.
        k: `[B,T,Hk,D]`, or None to append nothing. The caches may then overlap or be broadcast.
        v: Likewise.
        block_table: `[B,most pages]`, each row's pages. A page is any multiple of 16 tokens.

    The other arguments and the results are those of `attention`.
    """
    check_scalars("attention_decode", return_lse=return_lse)
    left, right = window_sides("attention_decode", window)
    out, lse = (DECODE_WITHOUT_APPEND if k is None else DECODE).call(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        cache_seqlens=cache_seqlens,
        k=k,
        v=v,
        block_table=block_table,
        valid=valid,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        scale=scale,
        window_left=left,
        window_right=right,
        softcap=softcap,
        causal=True,
    )
    return AttentionResult(out, lse) if return_lse else out


def window_sides(function: str, window: _Window | None) -> _Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"{function}: window must be (left, right), got {window!r}")
    return window[0], window[1]


def _batched(call: Call) -> list[str]:
    # Dropout's mask depends on a row's place in the whole batch.
    if call.cu_seqlens_q is not None or call.dropout:
        return []
    names = ["q", "k", "v", "valid", "out", "lse", "lse_rest"]
    for name, tensor, rank in (("alibi_slopes", call.alibi_slopes, 2), ("mask", call.mask, 4)):
        if tensor is not None and len(tensor.shape) == rank and tensor.shape[0] != 1:
            names.append(name)
    return names


def _decode_batched(call: Call) -> list[str]:
    if call.block_table is not None:
        return []
    names = ["q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "valid", "out", "lse"]
    slopes = call.alibi_slopes
    return names + ["alibi_slopes"] * (slopes is not None and len(slopes.shape) == 2)


def _by_head(call: Call) -> dict[str, int]:
    if getattr(call, "dropout", 0):
        return {}
    names = ("q", "k", "v", "k_cache", "v_cache", "out", "lse", "lse_rest")
    axes = dict.fromkeys(names, -2) | {"alibi_slopes": -1, "sinks": 0}
    mask = getattr(call, "mask", None)
    has_heads = mask is not None and len(mask.shape) >= 3 and mask.shape[-3] != 1
    return axes | {"mask": -3} if has_heads else axes


def _follow_determinism(settings: Settings) -> dict[str, bool]:
    asked = settings.wants_determinism() or os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return {"deterministic": True} if asked else {}


_OPTIONS = "alibi_slopes mask valid cu_seqlens_q cu_seqlens_k seed sinks"
_SCORING = "scale window_left window_right softcap causal"
_ATTRS = f"{_SCORING} top_left dropout fixed_seed deterministic mask_needs_grad"

BACKWARD = Operator(
    "attention_backward",
    function="attention",
    inputs=f"q k v out lse lse_rest grad_out grad_lse {_OPTIONS}",
    attrs=_ATTRS,
    outputs="grad_q grad_k grad_v grad_sinks grad_mask",
    overrides=_follow_determinism,
)

ATTENTION = Operator(
    "attention",
    inputs=f"q k v {_OPTIONS}",
    attrs=_ATTRS,
    outputs="out lse lse_rest",
    backward=BACKWARD,
    autocast="q k v",
    batched=_batched,
    by_channel=_by_head,
    appended="sinks mask_needs_grad",
)

PAGED = Operator(
    "paged_attention",
    function="attention",
    core="attention",
    inputs=f"q k v {_OPTIONS} block_table",
    attrs=_ATTRS,
    outputs="out lse lse_rest",
    autocast="q k v",
    by_channel=_by_head,
)


def _decode(name: str, appends: bool) -> Operator:
    return Operator(
        name,
        function="attention_decode",
        core="attention_decode",
        inputs="q k_cache v_cache cache_seqlens k v block_table valid alibi_slopes sinks",
        attrs=_SCORING,
        outputs="out lse",
        autocast="q k v",
        read_only="" if appends else "k_cache v_cache",
        batched=_decode_batched,
        by_channel=_by_head,
        appended="sinks",
    )


DECODE = _decode("attention_decode", appends=True)
# Its caches may be shared, broadcast or read-only.
DECODE_WITHOUT_APPEND = _decode("_attention_decode_without_append", appends=False)

OPERATORS = (ATTENTION, PAGED, DECODE, DECODE_WITHOUT_APPEND)

declare_autocast("attention", float16="autocast", bfloat16="autocast")
declare_autocast("attention_decode", float16="autocast", bfloat16="autocast")
