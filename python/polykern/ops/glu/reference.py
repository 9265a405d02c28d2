from __future__ import annotations

import math

import numpy as np

from polykern._operator import Array


def activate(x: Array, activation: str | None) -> tuple[Array, Array]:
    """The activation and its derivative."""
    if activation is None:
        return x, np.ones_like(x)
    if activation == "relu":
        return np.maximum(x, 0), 1.0 * (x > 0)
    if activation == "gelu":
        share = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        return x * share, share + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    rate, cubic = (math.sqrt(8 / math.pi), 0.044715) if activation == "gelu_tanh" else (1, 0)
    inner = rate * x * (1 + cubic * x * x)
    share = np.exp(-np.logaddexp(0, -inner))
    slope = share * np.exp(-np.logaddexp(0, inner)) * rate * (1 + 3 * cubic * x * x)
    return (share, slope) if activation == "sigmoid" else (x * share, share + x * slope)


def glu(gate: Array, up: Array | None = None, *, activation: str = "silu") -> Array:
    gate, up = np.split(gate, 2, -1) if up is None else (gate, up)
    return np.asarray(activate(gate, activation)[0] * up)


def glu_grads(
    grad_out: Array, gate: Array, up: Array | None = None, *, activation: str = "silu"
) -> dict[str, Array]:
    first, second = np.split(gate, 2, -1) if up is None else (gate, up)
    value, slope = activate(first, activation)
    grads = {"gate": grad_out * slope * second, "up": grad_out * value}
    return {"gate": np.concatenate(list(grads.values()), -1)} if up is None else grads
