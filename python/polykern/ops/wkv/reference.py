from __future__ import annotations

from itertools import pairwise

import numpy as np

from polykern._operator import Array

_EMPTY = np.array([[0.0], [0.0], [-1e38]])


def _sequences(
    k: Array, cu_seqlens: Array | None, valid: Array | None
) -> list[list[tuple[int, ...]]]:
    """The index into k of each step of each sequence."""
    if cu_seqlens is not None:
        row = (0,) * (k.ndim - 2)
        return [[(*row, t) for t in range(*span)] for span in pairwise(cu_seqlens)]
    spans = [(0, k.shape[1])] * len(k) if valid is None else valid
    return [[(row, t) for t in range(*span)] for row, span in enumerate(spans)]


def _open(state: Array) -> tuple[Array, Array, Array]:
    a, b, p = state
    return np.where(b == 0, 0, a), b, np.where(b == 0, -np.inf, p)


def _weights(past: Array, own: Array) -> tuple[Array, Array, Array]:
    top = np.maximum(past, own)
    base = np.where(top == -np.inf, 0, top)
    return np.exp(past - base), np.exp(own - base), top


def _total(past: Array, b: Array, own: Array) -> Array:
    """The sum of the weights, or 1 while every key has been -inf."""
    return np.where(past * b + own == 0, 1, past * b + own)


def wkv(
    time_decay: Array,
    time_first: Array,
    k: Array,
    v: Array,
    state: Array | None = None,
    *,
    cu_seqlens: Array | None = None,
    valid: Array | None = None,
) -> tuple[Array, Array]:
    """Returns y and the final state."""
    w, u = -np.exp(time_decay), time_first
    sequences = _sequences(k, cu_seqlens, valid)
    final = np.zeros((len(sequences), 3, len(w))) + (_EMPTY if state is None else state)
    y = np.zeros(k.shape)
    for n, steps in enumerate(sequences):
        a, b, p = _open(final[n].copy())
        for t in steps:
            past, own, _ = _weights(p, u + k[t])
            y[t] = (past * a + own * v[t]) / _total(past, b, own)
            past, own, p = _weights(p + w, k[t])
            a, b = past * a + own * v[t], past * b + own
            final[n] = np.where(b == 0, _EMPTY, (a, b, p))
    return y, final


def wkv_grads(
    grad_y: Array,
    grad_final_state: Array,
    time_decay: Array,
    time_first: Array,
    k: Array,
    v: Array,
    state: Array | None = None,
    *,
    cu_seqlens: Array | None = None,
    valid: Array | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """The gradients of the five inputs of `wkv`, by the chain rule, one step at a time."""
    w, u = -np.exp(time_decay), time_first
    grad_w, grad_u, grad_k, grad_v = (np.zeros(x.shape) for x in (w, u, k, v))
    grad_state = np.zeros(grad_final_state.shape) + grad_final_state
    for n, steps in enumerate(_sequences(k, cu_seqlens, valid)):
        initial = _EMPTY if state is None else state[n]
        history = [_open(initial)]
        for t in steps:
            a, b, p = history[-1]
            past, own, p = _weights(p + w, k[t])
            history.append((past * a + own * v[t], past * b + own, p))

        ga, gb, gp = np.where(history[-1][1] == 0, 0, grad_final_state[n])
        for t, (a, b, p) in zip(reversed(steps), reversed(history[:-1]), strict=True):
            past, own, _ = _weights(p + w, k[t])
            by_past, by_own = past * (ga * a + gb * b), own * (ga * v[t] + gb)
            by_top, past_is_top = gp - by_past - by_own, p + w > k[t]
            gp = by_past + by_top * past_is_top
            grad_w += gp
            grad_k[t], grad_v[t] = by_own + by_top * ~past_is_top, own * ga
            ga, gb = past * ga, past * gb

            past, own, _ = _weights(p, u + k[t])
            total = _total(past, b, own)
            y, pull = (past * a + own * v[t]) / total, grad_y[t] / total
            by_own = pull * own * past * (v[t] * b - a) / total
            grad_u += by_own
            grad_k[t] += by_own
            grad_v[t] += pull * own
            ga, gb, gp = ga + pull * past, gb - pull * past * y, gp - by_own
        if steps:
            grad_state[n] = np.where(initial[1] == 0, 0, (ga, gb, gp))
    return grad_w * w, grad_u, grad_k, grad_v, grad_state
