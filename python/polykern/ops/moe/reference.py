from __future__ import annotations

import numpy as np

from polykern._operator import Array


def moe_permute(
    x: Array, experts: Array, num_experts: int, *, capacity: int | None = None
) -> tuple[Array, Array, Array]:
    """Returns y, rows and offsets."""
    queues: list[list[tuple[int, int]]] = [[] for _ in range(num_experts)]
    for token, choice in np.argwhere(experts >= 0):
        queues[experts[token, choice]].append((token, choice))
    if capacity is not None:
        queues = [sorted(queue, key=lambda entry: entry[::-1])[:capacity] for queue in queues]

    offsets = np.cumsum([0, *map(len, queues)])
    y = np.zeros((experts.size if capacity is None else num_experts * capacity, x.shape[1]))
    rows = np.full(experts.shape, -1)
    for expert, queue in enumerate(queues):
        start = offsets[expert] if capacity is None else expert * capacity
        for row, (token, choice) in enumerate(queue, start):
            y[row], rows[token, choice] = x[token], row
    return y, rows, offsets


def moe_dispatch(
    x: Array, gates: Array, k: int, *, bias: Array | None = None, capacity: int | None = None
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns y, weights, rows, offsets and experts."""
    scores = gates if bias is None else gates + bias
    experts = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    y, rows, offsets = moe_permute(x, experts, gates.shape[1], capacity=capacity)
    weights = np.where(rows >= 0, np.take_along_axis(gates, experts, 1), 0)
    return y, weights, rows, offsets, experts


def moe_dispatch_grads(
    grad_y: Array, grad_weights: Array, rows: Array, experts: Array, num_experts: int
) -> tuple[Array, Array]:
    """The gradients of x and the gates."""
    grad_gates = np.zeros((len(rows), num_experts))
    np.put_along_axis(grad_gates, experts, np.where(rows >= 0, grad_weights, 0), 1)
    return moe_combine(grad_y, None, rows), grad_gates


def moe_combine(y: Array, weights: Array | None, rows: Array) -> Array:
    out = np.zeros((len(rows), y.shape[1]))
    for token, choice in np.argwhere(rows >= 0):
        out[token] += (1 if weights is None else weights[token, choice]) * y[rows[token, choice]]
    return out


def moe_combine_grads(
    grad_out: Array, y: Array, weights: Array | None, rows: Array
) -> tuple[Array, Array]:
    """The gradients of y and the weights."""
    grad_y, grad_weights = np.zeros(y.shape), np.zeros(rows.shape)
    for token, choice in np.argwhere(rows >= 0):
        row = rows[token, choice]
        grad_y[row] = (1 if weights is None else weights[token, choice]) * grad_out[token]
        grad_weights[token, choice] = grad_out[token] @ y[row]
    return grad_y, grad_weights
