from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from polykern._operator import Array
from polykern.ops.glu.reference import activate

_Place = tuple[Any, ...]


def _places(x: Array, cu_seqlens: Array | None, valid: Array | None) -> list[_Place]:
    """The index of each sequence's tokens."""
    if cu_seqlens is not None:
        return [(0,) * (x.ndim - 2) + (slice(*ends),) for ends in pairwise(cu_seqlens)]
    return [(row, slice(None) if valid is None else slice(*valid[row])) for row in range(len(x))]


def _sequences(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    valid: Array | None = None,
) -> Iterator[tuple[_Place, Array, Array, Array]]:
    """Each one's place, its inputs with the state before them, its results, and their slopes."""
    channels, width = weight.shape
    for n, place in enumerate(_places(x, cu_seqlens, valid)):
        state = np.zeros((width - 1, channels)) if initial_state is None else initial_state[n]
        inputs, length = np.concatenate([state, x[place]]), len(x[place])
        sums = np.sum([weight[:, tap] * inputs[tap : tap + length] for tap in range(width)], 0)
        yield place, inputs, *activate(sums + (0 if bias is None else bias), activation)


def causal_conv1d(x: Array, weight: Array, **options: Any) -> tuple[Array, Array]:
    y, states = np.zeros(x.shape), []
    for place, inputs, result, _ in _sequences(x, weight, **options):
        y[place] = result
        states.append(inputs[len(result) :])
    return y, np.reshape(states, (len(states), weight.shape[1] - 1, len(weight)))


def causal_conv1d_grads(
    grad_y: Array, grad_final_state: Array, x: Array, weight: Array, **options: Any
) -> dict[str, Array]:
    width = weight.shape[1]
    shapes = {
        "x": x.shape,
        "weight": weight.shape,
        "bias": weight.shape[:1],
        "initial_state": grad_final_state.shape,
    }
    grads = {name: np.zeros(shape) for name, shape in shapes.items()}
    for n, (place, inputs, _, slope) in enumerate(_sequences(x, weight, **options)):
        grad, length = grad_y[place] * slope, len(slope)
        grad_inputs = np.concatenate([np.zeros(slope.shape), grad_final_state[n]])
        for tap in range(width):
            grad_inputs[tap : tap + length] += weight[:, tap] * grad
            grads["weight"][:, tap] += (grad * inputs[tap : tap + length]).sum(0)
        grads["bias"] += grad.sum(0)
        grads["initial_state"][n], grads["x"][place] = np.split(grad_inputs, [width - 1])
    return grads


def causal_conv1d_decode(
    x: Array, weight: Array, state: Array, state_indices: Array | None = None, **options: Any
) -> tuple[Array, Array]:
    """Returns y and the updated pool."""
    rows = np.arange(len(state)) if state_indices is None else state_indices
    pool = np.concatenate([state, np.zeros((1, *state.shape[1:]))])  # Row -1 serves the padding.
    weight = np.pad(weight, [(0, 0), (state.shape[1] + 1 - weight.shape[1], 0)])
    y, pool[rows] = causal_conv1d(x, weight, initial_state=pool[rows], **options)
    for row, place in zip(rows, _places(x, options.get("cu_seqlens"), None), strict=True):
        y[place] = 0 if row < 0 else y[place]
    return y, pool[:-1]
