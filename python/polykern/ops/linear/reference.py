from __future__ import annotations

import math

import numpy as np

from polykern._operator import Array
from polykern.ops.quantize.reference import dequantize_weight, quantize


def int8_matmul(a: Array, b: Array) -> Array:
    # float64 holds these sums exactly.
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64), np.int32)


def a8w8_linear(
    x: Array,
    qweight: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    x_scale: Array | float | None = None,
    activation: str | None = None,
) -> Array:
    q, x_scale = quantize(x, scale=x_scale)
    out: Array = int8_matmul(q, qweight.T) * x_scale * scale + (0 if bias is None else bias)
    if activation == "relu":
        return np.asarray(np.maximum(out, 0))
    if activation == "gelu":
        return np.asarray(out * np.vectorize(math.erfc, [float])(-out / math.sqrt(2)) / 2)
    if activation == "silu":
        return np.asarray(out * np.exp(-np.logaddexp(0, -out)))
    return out


def weight_only_linear(x: Array, qweight: Array, scale: Array, bias: Array | None = None) -> Array:
    return np.asarray(x @ dequantize_weight(qweight, scale).T + (0 if bias is None else bias))


def weight_only_linear_grads(grad_out: Array, qweight: Array, scale: Array) -> tuple[Array, Array]:
    """Of x and the bias."""
    return grad_out @ dequantize_weight(qweight, scale), grad_out.sum(
        tuple(range(grad_out.ndim - 1))
    )


def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a @ b)


def matmul_grads(grad_out: Array, a: Array, b: Array) -> tuple[Array, Array]:
    leading = tuple(range(a.ndim - 1))
    return grad_out @ b.T, np.tensordot(a, grad_out, (leading, leading))
