from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from polykern._operator import Array

_Step = tuple[int, ...]


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def kda_log_decay(
    g: Array, gate: str, A_log: Array | None, dt_bias: Array | None, lower_bound: float | None
) -> tuple[Array, Array, Array]:
    """For g of shape `[...,HV,K or 1]`: the log decay, and its derivatives by g and by A_log."""
    if gate == "log":
        return g, np.ones_like(g), np.zeros_like(g)
    z = g if dt_bias is None else g + dt_bias.reshape(g.shape[-2:])
    rate = 1.0 if A_log is None else np.exp(A_log).reshape(-1, 1)
    if gate == "softplus":
        log_decay = -rate * np.logaddexp(0, z)
        return log_decay, -rate * _sigmoid(z), np.where(np.isinf(log_decay), 0, log_decay)
    assert lower_bound is not None
    slope = lower_bound * rate * _sigmoid(rate * z) * _sigmoid(-rate * z)
    return lower_bound * _sigmoid(rate * z), slope, slope * np.where(np.isinf(z), 0, z)


class _Recurrence:
    """The inputs with their activations applied, and q and k repeated for each value head."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        *,
        scale: float | None = None,
        initial_state: Array | None = None,
        cu_seqlens: Array | None = None,
        valid: Array | None = None,
        l2norm: bool = False,
        gate: str = "log",
        A_log: Array | None = None,
        dt_bias: Array | None = None,
        lower_bound: float | None = None,
        beta_sigmoid: bool = False,
    ) -> None:
        self.sequences: list[list[_Step]]
        if cu_seqlens is not None:
            row = (0,) * (q.ndim - 3)
            self.sequences = [[(*row, t) for t in range(*span)] for span in pairwise(cu_seqlens)]
        else:
            spans = [(0, q.shape[1])] * len(q) if valid is None else valid
            self.sequences = [[(n, t) for t in range(*span)] for n, span in enumerate(spans)]
        used = np.zeros((*q.shape[:-2], 1, 1), bool)
        for step in (step for steps in self.sequences for step in steps):
            used[step] = True
        g = g if g.ndim == q.ndim else g[..., None]
        q, k, self.v, g, beta = (np.where(used, x, 0) for x in (q, k, v, g, beta[..., None]))

        self.l2norm = l2norm
        self.scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
        self.group = v.shape[-2] // q.shape[-2] if q.shape[-2] else 1
        q, k = (np.repeat(x, self.group, -2) for x in (q, k))
        self.q_norm, self.k_norm = (
            np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if l2norm else 1.0 for x in (q, k)
        )
        self.q, self.k = q / self.q_norm, k / self.k_norm
        log_decay, self.by_g, self.by_A_log = kda_log_decay(g, gate, A_log, dt_bias, lower_bound)
        self.decay = np.exp(log_decay)
        self.beta = _sigmoid(beta) if beta_sigmoid else beta
        self.by_beta = _sigmoid(beta) * _sigmoid(-beta) if beta_sigmoid else 1.0
        self.initial = np.zeros((len(self.sequences), v.shape[-2], q.shape[-1], v.shape[-1]))
        self.initial += 0 if initial_state is None else initial_state

    def step(self, t: _Step, state: Array) -> tuple[Array, Array, Array]:
        """The decayed state, the residual, and the new state."""
        decayed = self.decay[t][..., None] * state
        residual = self.v[t] - _read(self.k[t], decayed)
        return decayed, residual, decayed + _outer(self.beta[t] * self.k[t], residual)

    def through_norm(self, grad: Array, x: Array, norm: Array | float) -> Array:
        """From a repeated and normalised q or k back to the raw one."""
        grad = (grad - self.l2norm * x * (x * grad).sum(-1, keepdims=True)) / norm
        *tokens, heads, size = grad.shape
        return np.asarray(grad.reshape(*tokens, heads // self.group, self.group, size).sum(-2))


def _read(keys: Array, state: Array) -> Array:
    return np.asarray((keys[:, None] @ state)[:, 0])


def _against(state: Array, values: Array) -> Array:
    return np.asarray((state @ values[..., None])[..., 0])


def _outer(keys: Array, values: Array) -> Array:
    return np.asarray(keys[..., None] * values[:, None])


def kda(q: Array, k: Array, v: Array, g: Array, beta: Array, **options: Any) -> tuple[Array, Array]:
    """Returns the output and the final state."""
    given = _Recurrence(q, k, v, g, beta, **options)
    out, states = np.zeros(v.shape), given.initial
    for n, steps in enumerate(given.sequences):
        for t in steps:
            states[n] = given.step(t, states[n])[2]
            out[t] = given.scale * _read(given.q[t], states[n])
    return out, states


def kda_decode(
    state: Array,
    state_indices: Array | None = None,
    draft_indices: Array | None = None,
    **arguments: Any,
) -> tuple[Array, Array]:
    """Returns the output and the new pool."""
    rows = np.arange(len(state)) if state_indices is None else state_indices
    out, final = kda(initial_state=state[rows], **arguments)
    pool, offsets = state.copy(), arguments.get("cu_seqlens")
    pool[rows[rows >= 0]] = final[rows >= 0]
    if draft_indices is not None:
        given = _Recurrence(initial_state=state[rows], **arguments)
        for n in np.flatnonzero(rows >= 0):
            for t, row in zip(given.sequences[n], draft_indices[n], strict=False):
                given.initial[n] = given.step(t, given.initial[n])[2]
                if row >= 0:
                    pool[row] = given.initial[n]
    for n in np.flatnonzero(rows < 0):
        if offsets is None:
            out[n] = 0
        else:
            out[..., offsets[n] : offsets[n + 1], :, :] = 0
    return out, pool


def kda_grads(
    grad_out: Array,
    grad_final_state: Array | float,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    **options: Any,
) -> dict[str, Array]:
    """The gradient of each floating input of `kda` by its name, one step at a time."""
    given = _Recurrence(q, k, v, g, beta, **options)
    grad_q, grad_k, grad_write, grad_log = (np.zeros(given.q.shape) for _ in range(4))
    grad_v, grad_states = np.zeros(v.shape), np.zeros(given.initial.shape) + grad_final_state
    for n, steps in enumerate(given.sequences):
        history = [given.initial[n]]
        for t in steps[:-1]:
            history.append(given.step(t, history[-1])[2])
        for t in reversed(steps):
            decayed, residual, state = given.step(t, history.pop())
            grad_q[t] = given.scale * _against(state, grad_out[t])
            grad = grad_states[n] + given.scale * _outer(given.q[t], grad_out[t])
            grad_write[t] = _against(grad, residual)
            grad_v[t] = _read(given.beta[t] * given.k[t], grad)
            grad_k[t] = given.beta[t] * grad_write[t] - _against(decayed, grad_v[t])
            grad -= _outer(given.k[t], grad_v[t])
            grad_log[t] = (grad * decayed).sum(-1)
            grad_states[n] = given.decay[t][..., None] * grad

    if g.ndim < q.ndim:
        grad_log = grad_log.sum(-1, keepdims=True)
    tokens = tuple(range(q.ndim - 2))
    grads = {
        "q": given.through_norm(grad_q, given.q, given.q_norm),
        "k": given.through_norm(grad_k, given.k, given.k_norm),
        "v": grad_v,
        "g": (grad_log * given.by_g).reshape(g.shape),
        "beta": (grad_write * given.k * given.by_beta).sum(-1),
        "initial_state": grad_states,
    }
    for name, grad in (
        ("A_log", (grad_log * given.by_A_log).sum((*tokens, -1))),
        ("dt_bias", (grad_log * given.by_g).sum(tokens)),
    ):
        if options.get(name) is not None:
            grads[name] = grad.reshape(options[name].shape)
    return grads
