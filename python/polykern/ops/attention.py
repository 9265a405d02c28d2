"""Attention that never holds the matrix of scores."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from polykern._arguments import check_scalars, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call, shim_for
from polykern._operator import (
    Allocator,
    Attr,
    Attrs,
    Input,
    Operator,
    Output,
    Settings,
    Tensor,
    Tensors,
    accumulator,
)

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
    mask: Tensor | None = None,
    valid: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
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
        mask: Broadcasts to `[B,H,Sq,Sk]`. Boolean, where True keeps, or added to the scores.
        valid: `[B,2]`, the first key and the end of each padded row.
        dropout: The share of weights to drop.
        seed: An int or a tensor of one, which fixes dropout's mask. By default it is drawn from
            the framework's generator.
        cu_seqlens_q: `[N+1]` offsets of packed sequences.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q: An upper bound that can only help speed. Today's kernels don't need it.
        max_seqlen_k: Likewise.
        deterministic: Ask for the same bits from every backward pass, as the framework's own
            setting and `FLASH_ATTENTION_DETERMINISTIC=1` also do. The CPU always gives them.
        return_lse: Also return the log of each row's sum of exponentials, `[B,H,Sq]`.

    Returns:
        `out`, which is `[B,Sq,H,Dv]`, or `(out, lse)`. Both carry gradients. A row with no keys
        gives 0, and an `lse` of -inf.
    """
    if not isinstance(align, str) or align not in _ALIGNMENTS:
        raise ValueError(f"attention: align must be one of {_ALIGNMENTS}, got {align!r}")
    check_scalars("attention", dropout=dropout, return_lse=return_lse)
    seed_tensor = None
    if seed is None:
        seed, seed_tensor = 0, shim_for(ATTENTION, q).random_seed(q) if dropout else None
    elif isinstance(seed, shim_for(ATTENTION, q).tensor_types):
        seed, seed_tensor = 0, seed
    inputs = (q, k, v, alibi_slopes, mask, valid, cu_seqlens_q, cu_seqlens_k, seed_tensor)
    scoring = (scale, *window_sides("attention", window), softcap)
    attrs = (*scoring, causal, align == "top_left", dropout, seed, deterministic)
    out, lse, _ = call(ATTENTION, inputs, attrs)
    return AttentionResult(out, lse) if return_lse else out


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
    inputs = (q, k_cache, v_cache, cache_seqlens, k, v, block_table, valid, alibi_slopes)
    out, lse = decode(inputs, (scale, *window_sides("attention_decode", window), softcap, True))
    return AttentionResult(out, lse) if return_lse else out


def decode(inputs: Tensors, attrs: Attrs) -> Tensors:
    """`attention_decode` with the operator's own arguments."""
    k = inputs[4]
    return call(DECODE_WITHOUT_APPEND if k is None else DECODE, inputs, attrs)


def window_sides(function: str, window: _Window | None) -> _Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"{function}: window must be (left, right), got {window!r}")
    return window[0], window[1]


def _results(new: Allocator, function: str, q: Tensor, name: str, v: Tensor) -> Tensors:
    if len(q.shape) not in (3, 4):
        raise wrong_shape(function, "q", "[B,Sq,H,D], or [total,H,D] when packed", q)
    if len(v.shape) == 0:
        raise wrong_shape(function, name, "[B,Sk,Hk,Dv]", v)
    *rows, length, heads, _ = q.shape
    return (
        new.empty((*rows, length, heads, v.shape[-1]), new.dtype(q), q),
        new.empty((*rows, heads, length), accumulator(new.dtype(q)), q),
    )


def _allocate(new: Allocator, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensors:
    out, lse = _results(new, "attention", q, "v", v)
    return out, lse, new.like(lse)


def _batched(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, mask: Tensor, *rest: Tensor
) -> list[str]:
    cu_seqlens_q, dropout = rest[1], rest[-3]
    # Dropout's mask depends on a row's place in the whole batch.
    if cu_seqlens_q is not None or dropout:
        return []
    names = ["q", "k", "v", "valid", "out", "lse", "lse_rest"]
    for name, tensor, rank in (("alibi_slopes", slopes, 2), ("mask", mask, 4)):
        if tensor is not None and len(tensor.shape) == rank and tensor.shape[0] != 1:
            names.append(name)
    return names


def _decode_batched(*values: Tensor) -> list[str]:
    block_table, _, slopes = values[6:9]
    if block_table is not None:
        return []
    names = ["q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "valid", "out", "lse"]
    return names + ["alibi_slopes"] * (slopes is not None and len(slopes.shape) == 2)


def _follow_determinism(settings: Settings, attrs: Attrs) -> Attrs:
    asked = settings.wants_determinism() or os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return (*attrs[:-1], True) if asked else attrs


def _optional(*names: str) -> list[Input]:
    return [Input(name, optional=True) for name in names]


_OPTIONS = _optional("alibi_slopes", "mask", "valid", "cu_seqlens_q", "cu_seqlens_k", "seed")
_SCORING = (
    Attr("scale", "float?", None),
    Attr("window_left", "int?", None),
    Attr("window_right", "int?", None),
    Attr("softcap", "float", 0.0),
)
_ATTRS = (
    *_SCORING,
    Attr("causal", "bool", False),
    Attr("top_left", "bool", False),
    Attr("dropout", "float", 0.0),
    Attr("fixed_seed", "int", 0),
    Attr("deterministic", "bool", False),
)

BACKWARD = Operator(
    "attention_backward",
    function="attention",
    lead="q",
    inputs=(
        *map(Input, ("q", "k", "v", "out", "lse", "lse_rest", "grad_out")),
        *_optional("grad_lse"),
        *_OPTIONS,
    ),
    attrs=_ATTRS,
    outputs=[Output(f"grad_{name}") for name in "qkv"],
    allocate=lambda new, q, k, v, *_: (new.like(q), new.like(k), new.like(v)),
    settle=_follow_determinism,
)

ATTENTION = Operator(
    "attention",
    function="attention",
    lead="q",
    inputs=(*(Input(name, grad=True, autocast="policy") for name in "qkv"), *_OPTIONS),
    attrs=_ATTRS,
    outputs=(Output("out", grad=True), Output("lse", grad=True), Output("lse_rest")),
    allocate=_allocate,
    backward=BACKWARD,
    batched=_batched,
)


def _decode(name: str, appends: bool) -> Operator:
    return Operator(
        name,
        function="attention_decode",
        lead="q",
        inputs=(
            Input("q", autocast="policy"),
            Input("k_cache", written=appends),
            Input("v_cache", written=appends),
            Input("cache_seqlens"),
            *(Input(name, optional=True, autocast="policy") for name in "kv"),
            *_optional("block_table", "valid", "alibi_slopes"),
        ),
        attrs=(*_SCORING, Attr("causal", "bool", True)),
        outputs=(Output("out"), Output("lse")),
        allocate=lambda new, q, _, v_cache, *rest: _results(
            new, "attention_decode", q, "v_cache", v_cache
        ),
        batched=_decode_batched,
        core="attention_decode",
    )


DECODE = _decode("attention_decode", appends=True)
# Its caches may be shared, broadcast or read-only.
DECODE_WITHOUT_APPEND = _decode("_attention_decode_without_append", appends=False)

OPERATORS = (ATTENTION, DECODE, DECODE_WITHOUT_APPEND)

declare_autocast("attention", float16="autocast", bfloat16="autocast")
declare_autocast("attention_decode", float16="autocast", bfloat16="autocast")
