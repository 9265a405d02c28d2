from __future__ import annotations

import numpy as np

from polykern._operator import Array


def _quantized(x: Array, scale: Array, most: int, rounding: str) -> Array:
    """The division is part of the definition, so it is made in float32."""
    with np.errstate(all="ignore"):
        ratio = (x.astype(np.float32) / scale.astype(np.float32)).astype(np.float64)
    ratio = np.where((scale == 0) | np.isnan(ratio), 0, ratio).clip(-most, most)
    whole = np.rint(ratio) if rounding == "even" else np.trunc(ratio + np.copysign(0.5, ratio))
    return np.asarray(whole, np.int8)


def _scales(x: Array, most: int) -> Array:
    largest = np.abs(x).max(-1, keepdims=True, initial=0)
    return np.asarray(largest.astype(np.float32) / np.float32(most), np.float64)


def _for_each_row(scale: Array | float, x: Array) -> Array:
    scale = np.asarray(scale, np.float32).astype(np.float64)
    shape = (*x.shape[:-1], 1)
    return np.full(shape, scale.item()) if scale.size == 1 else scale.reshape(shape)


def quantize(
    x: Array, *, scale: Array | float | None = None, rounding: str = "even"
) -> tuple[Array, Array]:
    scale = _scales(x, 127) if scale is None else _for_each_row(scale, x)
    return _quantized(x, scale, 127, rounding), scale


def dequantize(q: Array, scale: Array | float) -> Array:
    return np.asarray(q * _for_each_row(scale, q))


def quantize_weight(
    weight: Array, *, bits: int = 8, group_size: int | None = None
) -> tuple[Array, Array]:
    channels, size = weight.shape
    groups = (
        weight[:, None]
        if group_size is None
        else weight.reshape(channels, size // group_size, group_size)
    )
    most = 2 ** (bits - 1) - 1
    scale = _scales(groups, most)
    q = _quantized(groups, scale, most, "even").reshape(weight.shape)
    if bits == 4:
        stored = (q + 8).astype(np.uint8)
        q = stored[:, ::2] | stored[:, 1::2] << 4
    return q, scale[:, 0, 0] if group_size is None else scale[..., 0]


def dequantize_weight(qweight: Array, scale: Array) -> Array:
    q = qweight.astype(np.float64)
    if qweight.dtype == np.uint8:
        q = np.stack([q % 16, q // 16], -1).reshape(len(q), 2 * q.shape[1]) - 8
    scale = scale[:, None] if scale.ndim == 1 else scale
    return np.asarray(q * scale.repeat(q.shape[1] // max(scale.shape[1], 1), 1))
