from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern._operator import Array


def _by_channel(x: Array, channel_axis: int) -> Array:
    """As [positions, C]."""
    moved = np.moveaxis(x, channel_axis, -1)
    return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])


def _restored(rows: Array, x: Array, channel_axis: int) -> Array:
    return np.moveaxis(rows.reshape(np.moveaxis(x, channel_axis, -1).shape), -1, channel_axis)


def batch_norm(
    x: Array,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array | None, Array | None]:
    """Returns y and the new running statistics."""
    rows, mean, variance = _by_channel(x, channel_axis), running_mean, running_var
    if len(rows) == 0:
        return x, running_mean, running_var
    if training:
        mean, variance = rows.mean(0), rows.var(0)
        if running_mean is not None:
            running_mean = (1 - momentum) * running_mean + momentum * mean
            running_var = (1 - momentum) * running_var + momentum * rows.var(0, ddof=1)
    y = (rows - mean) / np.sqrt(variance + eps)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return _restored(y, x, channel_axis), running_mean, running_var


def batch_norm_grads(
    grad_y: Array,
    x: Array,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    *,
    training: bool = False,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """The gradients of x, weight and bias."""
    rows, grad = _by_channel(x, channel_axis), _by_channel(grad_y, channel_axis)
    if len(rows) == 0:
        return x, grad.sum(0), grad.sum(0)
    mean, variance = (rows.mean(0), rows.var(0)) if training else (running_mean, running_var)
    deviation = np.sqrt(variance + eps)
    normal = (rows - mean) / deviation
    grad_x = grad - grad.mean(0) - normal * (grad * normal).mean(0) if training else grad
    grad_x = grad_x * (1 if weight is None else weight) / deviation
    return _restored(grad_x, x, channel_axis), (grad * normal).sum(0), grad.sum(0)
