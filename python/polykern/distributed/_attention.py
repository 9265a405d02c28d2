"""Context-parallel attention: ranks trade their tokens of all heads for all tokens of some."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import polykern as pk
from polykern._arguments import check_scalars, wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks
from polykern.ops.attention import AttentionResult

_TOKENS, _HEADS = -3, -2


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    group: Any = None,
    **options: Any,
) -> Any:
    """`polykern.attention` on sequences whose queries and keys are shared out in rank order.

    `mask`, `valid` and the offsets are those of the whole sequences, and are the same on every
    rank. It waits for the device once, to learn the other ranks' lengths.
    """
    check_scalars("attention", dropout=dropout, return_lse=return_lse)
    ranks = Ranks("attention", group, q=q, k=k, v=v)
    _check_heads(q, k, v, alibi_slopes, mask)
    if sinks is not None and sinks.shape != (q.shape[_HEADS],):
        raise wrong_shape("attention", "sinks", f"[H] = [{q.shape[_HEADS]}]", sinks)
    if options.get("block_table") is not None:
        raise ValueError("attention: block_table must be None across ranks, got a tensor")
    lengths = ranks.gather_numbers(q.shape[_TOKENS], k.shape[_TOKENS], device=q.device)
    queries, keys = lengths.T.tolist()

    per_key_head = q.shape[_HEADS] // k.shape[_HEADS]
    copies = _copies_of_key_heads(k.shape[_HEADS], per_key_head, ranks.size)
    key_heads = ranks.shares(k.shape[_HEADS] * copies)
    heads = [count * per_key_head // copies for count in key_heads]
    if copies > 1:
        k, v = (x.repeat_interleave(copies, _HEADS) for x in (k, v))
    if alibi_slopes is not None:
        alibi_slopes = alibi_slopes.split(heads, -1)[ranks.rank]
    if mask is not None and mask.ndim >= 3 and mask.shape[-3] > 1:
        mask = mask.split(heads, -3)[ranks.rank]
    if dropout:  # Each rank numbers its heads from 0, so with one seed they would drop alike.
        seed = (torch.randint(2**62, (1,), device=q.device) if seed is None else seed) + ranks.rank

    out, lse = pk.attention(
        _trade(ranks, q, _HEADS, heads, _TOKENS, queries),
        *(_trade(ranks, x, _HEADS, key_heads, _TOKENS, keys) for x in (k, v)),
        alibi_slopes=alibi_slopes,
        sinks=None if sinks is None else sinks.split(heads)[ranks.rank],
        mask=mask,
        dropout=dropout,
        seed=seed,
        return_lse=True,
        **options,
    )
    out = _trade(ranks, out, _TOKENS, queries, _HEADS, heads)
    return AttentionResult(out, _trade(ranks, lse, -1, queries, -2, heads)) if return_lse else out


def _check_heads(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, mask: Tensor) -> None:
    if q.ndim not in (3, 4):
        raise wrong_shape("attention", "q", "[B,Sq,H,D], or [total,H,D] when packed", q)
    heads = q.shape[_HEADS]
    if k.ndim != q.ndim or not k.shape[_HEADS] or heads % k.shape[_HEADS]:
        raise wrong_shape("attention", "k", f"[B,Sk,Hk,D], where Hk divides H = {heads}", k)
    if v.shape[:-1] != k.shape[:-1]:
        raise wrong_shape("attention", "v", "[B,Sk,Hk,Dv], like k", v)
    if slopes is not None and slopes.shape[-1:] != (heads,):
        raise wrong_shape("attention", "alibi_slopes", f"[H] or [B,H], with H = {heads}", slopes)
    if mask is not None and mask.ndim >= 3 and mask.shape[-3] not in (1, heads):
        raise wrong_shape("attention", "mask", f"[B,H,Sq,Sk], with H = {heads} or 1", mask)


def _copies_of_key_heads(key_heads: int, per_key_head: int, ranks: int) -> int:
    """The fewest that leave the busiest rank the fewest heads of q."""
    divisors = [n for n in range(1, per_key_head + 1) if per_key_head % n == 0]
    return min(divisors, key=lambda n: math.ceil(key_heads * n / ranks) / n, default=1)


def _trade(
    ranks: Ranks,
    x: Tensor,
    cut: int,
    cut_sizes: Sequence[int],
    join: int,
    join_sizes: Sequence[int],
) -> Tensor:
    """Deals out x along the axis `cut`, and joins what the ranks dealt here along `join`."""
    pieces, shapes = x.split(cut_sizes, cut), []
    for size in join_sizes:
        shapes.append(list(pieces[ranks.rank].shape))
        shapes[-1][join] = size
    received = [math.prod(shape) for shape in shapes]
    flat = torch.cat([piece.flatten() for piece in pieces])
    flat, _ = ranks.exchange(flat, [piece.numel() for piece in pieces], received)
    parts = zip(flat.split(received), shapes, strict=True)
    return torch.cat([part.view(shape) for part, shape in parts], join)
