from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from polykern._operator import Array


def _stir(x: Array) -> Array:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))


def _dropout_factors(dropout: float, seed: int, sequence: int, shape: tuple[int, ...]) -> Array:
    """For one sequence's `[H,Sq,Sk]` weights."""
    heads, queries, keys = np.indices(shape, np.uint64, sparse=True)
    start = _stir(_stir(np.array([seed % 2**64], np.uint64)) + np.uint64(sequence))
    secret = _stir(_stir(start + heads) + queries) | np.uint64(1)
    x = keys.astype(np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    drawn = secret.astype(np.uint32) * (x ^ x >> 15) + (secret >> np.uint64(32)).astype(np.uint32)
    return np.asarray((drawn >> 8 >= int(dropout * 2**24)) / (1 - dropout))


class _Sequence(NamedTuple):
    """Arrays have the heads first, and k and v are repeated for each query head."""

    queries: tuple[Any, ...]
    keys: tuple[Any, ...]
    q: Array
    k: Array
    v: Array
    weights: Array
    lse: Array
    of_sink: Array  # Its weight.
    kept: Array | float
    slope: Array  # Of a score, by q . k.


def _sequences(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    align: str = "bottom_right",
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    valid: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array = 0,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
) -> Iterator[_Sequence]:
    places: list[Any] = [((n,), (n,)) for n in range(len(q))]
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        row = (0,) * (q.ndim - 3)
        spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
        places = [((*row, slice(*a)), (*row, slice(*b))) for a, b in spans]
    group = q.shape[-2] // max(k.shape[-2], 1)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    left, right = (np.inf if x is None or x < 0 else x for x in window or (None, None))

    for n, (queries, keys) in enumerate(places):
        own_q = q[queries].swapaxes(0, 1)
        own_k, own_v = (np.repeat(x[keys].swapaxes(0, 1), group, 0) for x in (k, v))
        i, j = np.indices((own_q.shape[1], own_k.shape[1]), sparse=True)
        if valid is not None:
            absent = (j[0] < valid[n, 0]) | (j[0] >= valid[n, 1])
            own_k[:, absent] = own_v[:, absent] = 0
        scores = scale * own_q @ own_k.swapaxes(1, 2)
        slope = np.full(scores.shape, float(scale))
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
            slope *= 1 - (scores / softcap) ** 2
        ahead = j - i - (0 if align == "top_left" else j.size - i.size)
        if alibi_slopes is not None:
            slopes = alibi_slopes[n] if alibi_slopes.ndim == 2 else alibi_slopes
            scores -= slopes[:, None, None] * abs(ahead)
        if mask is not None:
            own = np.broadcast_to(mask, (len(q), *scores.shape))[n]
            scores += np.where(own, 0, -np.inf) if own.dtype == bool else own
        scores[:, (ahead < -left) | (ahead > (0 if causal else right))] = -np.inf
        if valid is not None:
            scores[..., absent] = -np.inf

        sink = np.full(len(own_q), -np.inf) if sinks is None else sinks
        scores = np.dstack([scores, np.broadcast_to(sink[:, None], scores.shape[:2])])
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(np.isinf(largest), 0, largest))
        total = np.maximum(weights.sum(-1, keepdims=True), 1)
        weights, of_sink = weights[..., :-1] / total, weights[..., -1:] / total
        number = int(np.asarray(seed).item())
        kept = _dropout_factors(dropout, number, n, weights.shape) if dropout else 1.0
        lse = (largest + np.log(total))[..., 0]
        yield _Sequence(queries, keys, own_q, own_k, own_v, weights, lse, of_sink, kept, slope)


def attention(
    q: Array, k: Array, v: Array, block_table: Array | None = None, **options: Any
) -> tuple[Array, Array]:
    """Returns the output and lse."""
    if block_table is not None:
        ends = options["cu_seqlens_k"]
        owners = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
        column, place = np.divmod(np.arange(ends[-1]) - ends[owners], k.shape[1])
        k, v = (x[block_table[owners, column], place][(None,) * (q.ndim - 3)] for x in (k, v))
    out, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.zeros(q.shape[:-1])
    for one in _sequences(q, k, v, **options):
        out[one.queries] = (one.weights * one.kept @ one.v).swapaxes(0, 1)
        lse[one.queries] = one.lse.T
    return out, lse.swapaxes(-1, -2)


def attention_grads(
    grad_out: Array, grad_lse: Array, q: Array, k: Array, v: Array, **options: Any
) -> dict[str, Array]:
    """The gradients of q, k and v, and of any sinks and additive mask."""
    grad_q, grad_k, grad_v = (np.zeros(x.shape) for x in (q, k, v))
    grad_sinks, by_scores = np.zeros(q.shape[-2]), []

    def over_groups(x: Array) -> Array:
        groups = x.reshape(k.shape[-2], len(x) // max(k.shape[-2], 1), *x.shape[1:])
        return np.asarray(groups.sum(1).swapaxes(0, 1))

    for one in _sequences(q, k, v, **options):
        by_out = grad_out[one.queries].swapaxes(0, 1)
        by_lse = grad_lse.swapaxes(-1, -2)[one.queries].T[..., None]
        by_weight = by_out @ one.v.swapaxes(1, 2) * one.kept
        mean = (by_weight * one.weights).sum(-1, keepdims=True)
        by_score = one.weights * (by_weight - mean + by_lse)
        by_dot = by_score * one.slope
        by_scores += [by_score] * ("mask" in options)
        grad_sinks += (one.of_sink * (by_lse - mean)).sum((1, 2))
        grad_q[one.queries] = (by_dot @ one.k).swapaxes(0, 1)
        grad_k[one.keys] = over_groups(by_dot.swapaxes(1, 2) @ one.q)
        grad_v[one.keys] = over_groups((one.weights * one.kept).swapaxes(1, 2) @ by_out)
    grads: dict[str, Array] = {"q": grad_q, "k": grad_k, "v": grad_v}
    if options.get("sinks") is not None:
        grads["sinks"] = grad_sinks
    if (mask := options.get("mask")) is not None and mask.dtype != bool:
        whole = np.reshape(by_scores, (len(q), q.shape[2], q.shape[1], k.shape[1]))
        shape = (1,) * (4 - mask.ndim) + mask.shape
        broadcast = tuple(axis for axis, size in enumerate(shape) if size == 1)
        grads["mask"] = whole.sum(broadcast).reshape(mask.shape)
    return grads


def attention_decode(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    **options: Any,
) -> tuple[Array, Array, Array, Array]:
    """Returns the output, lse and the new caches."""
    caches = k_cache.copy(), v_cache.copy()
    out, lse = np.zeros((*q.shape[:-1], v_cache.shape[-1])), np.zeros(q.shape[:-1]).swapaxes(1, 2)
    for n, before in enumerate(cache_seqlens):
        steps = np.arange(before + (0 if k is None else k.shape[1]))
        page, place = np.divmod(steps, k_cache.shape[1])
        page = page + n if block_table is None else block_table[n, page]
        for cache, added in zip(caches, (k, v), strict=True):
            if added is not None:
                cache[page[before:], place[before:]] = added[n]
        own = {name: x[n, None] if np.ndim(x) == 2 else x for name, x in options.items()}
        keys, values = (cache[None, page, place] for cache in caches)
        out[n, None], lse[n, None] = attention(q[n, None], keys, values, causal=True, **own)
    return out, lse, *caches
