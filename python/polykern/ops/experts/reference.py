from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from polykern._operator import Array
from polykern.ops.glu.reference import activate
from polykern.ops.quantize.reference import dequantize_weight


def _matrix(stack: Array, scale: Array | None, expert: int) -> Array:
    return stack[expert] if scale is None else dequantize_weight(stack[expert], scale[expert])


def grouped_matmul(x: Array, weights: Array, offsets: Array, scale: Array | None = None) -> Array:
    y = np.zeros((len(x), weights.shape[1]))
    for expert, (begin, end) in enumerate(pairwise(offsets)):
        y[begin:end] = x[begin:end] @ _matrix(weights, scale, expert).T
    return y


def grouped_matmul_grads(
    grad_y: Array, x: Array, weights: Array, offsets: Array, scale: Array | None = None
) -> dict[str, Array]:
    grads = {"x": np.zeros(x.shape), "weights": np.zeros((*weights.shape[:2], x.shape[1]))}
    for expert, (begin, end) in enumerate(pairwise(offsets)):
        grads["x"][begin:end] = grad_y[begin:end] @ _matrix(weights, scale, expert)
        grads["weights"][expert] = grad_y[begin:end].T @ x[begin:end]
    return grads


class _Expert(NamedTuple):
    """One expert's forward pass on the choices that name it."""

    number: int
    tokens: Array
    choices: Array
    gate_up: Array
    down: Array
    hidden: Array
    slopes: Array  # Of the hidden values, by the gates and ups in their stored order.
    y: Array


def _run_experts(
    x: Array,
    experts: Array,
    gate_up: Array,
    down: Array,
    activation: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    gate_up_scale: Array | None = None,
    down_scale: Array | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
) -> Iterator[_Expert]:
    width, most = gate_up.shape[1] // 2, np.inf if limit is None else limit
    gates = np.s_[:, ::2] if interleaved else np.s_[:, :width]
    ups = np.s_[:, 1::2] if interleaved else np.s_[:, width:]
    for number in np.unique(experts[experts >= 0]):
        tokens, choices = np.nonzero(experts == number)
        first, second = _matrix(gate_up, gate_up_scale, number), _matrix(down, down_scale, number)
        both = x[tokens] @ first.T + (0 if gate_up_bias is None else gate_up_bias[number])
        active, slope = activate(alpha * np.minimum(both[gates], most), activation)
        factor = both[ups].clip(-most, most) + up_offset
        slopes = np.empty(both.shape)
        slopes[gates] = slope * factor * (both[gates] <= most)
        slopes[ups] = active / alpha * (np.abs(both[ups]) <= most)
        hidden = active / alpha * factor
        y = hidden @ second.T + (0 if down_bias is None else down_bias[number])
        yield _Expert(number, tokens, choices, first, second, hidden, slopes, y)


def moe_experts(x: Array, weights: Array, **others: Any) -> Array:
    out = np.zeros(x.shape)
    for expert in _run_experts(x, **others):
        np.add.at(out, expert.tokens, weights[expert.tokens, expert.choices, None] * expert.y)
    return out


def moe_experts_grads(grad_out: Array, x: Array, weights: Array, **others: Any) -> dict[str, Array]:
    (count, both, _), size = others["gate_up"].shape, x.shape[1]
    grads = {
        "x": np.zeros(x.shape),
        "weights": np.zeros(weights.shape),
        "gate_up": np.zeros((count, both, size)),
        "down": np.zeros((count, size, both // 2)),
        "gate_up_bias": np.zeros((count, both)),
        "down_bias": np.zeros((count, size)),
    }
    for expert in _run_experts(x, **others):
        chosen, arriving = (expert.tokens, expert.choices), grad_out[expert.tokens]
        grads["weights"][chosen] = (arriving * expert.y).sum(1)
        grad_y = weights[chosen][:, None] * arriving
        grad_hidden = grad_y @ expert.down
        doubled = grad_hidden.repeat(2, 1) if others.get("interleaved") else np.tile(grad_hidden, 2)
        grad_both = doubled * expert.slopes
        np.add.at(grads["x"], expert.tokens, grad_both @ expert.gate_up)
        grads["gate_up"][expert.number] = grad_both.T @ x[expert.tokens]
        grads["down"][expert.number] = grad_y.T @ expert.hidden
        grads["gate_up_bias"][expert.number] = grad_both.sum(0)
        grads["down_bias"][expert.number] = grad_y.sum(0)
    return grads
