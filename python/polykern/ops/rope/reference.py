from __future__ import annotations

from typing import Any

import numpy as np

from polykern._operator import Array


def _rotation(
    x: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    interleaved: bool = False,
    base: float = 10000.0,
    rotary_dim: int | None = None,
) -> tuple[Array, ...]:
    """The channels a and b of every pair, and then the cosine and the sine that each reads."""
    rotated = x.shape[-1] if rotary_dim is None else rotary_dim
    pair = np.arange(rotated // 2)
    a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + rotated // 2)
    rows = np.arange(x.shape[-3]) if positions is None else positions
    if cos is None or sin is None:
        angles = rows[..., None] * base ** (-2 * pair / max(rotated, 1))
        cos, sin = np.cos(angles), np.sin(angles)
    elif cos.ndim == 2:
        cos, sin = cos[rows], sin[rows]
    if x.ndim == 3 and cos.ndim == 3:
        cos, sin = cos[0], sin[0]
    columns = (a, b) if cos.shape[-1] == rotated else (pair, pair)
    return a, b, *(table[..., None, column] for column in columns for table in (cos, sin))


def rope(x: Array, **options: Any) -> Array:
    """Rotates one tensor. The options are those of `polykern.rope`, without `inplace`."""
    a, b, cos_a, sin_a, cos_b, sin_b = _rotation(x, **options)
    y = x.astype(np.float64)
    y[..., a] = x[..., a] * cos_a - x[..., b] * sin_a
    y[..., b] = x[..., b] * cos_b + x[..., a] * sin_b
    return y


def rope_grads(grad_y: Array, **options: Any) -> Array:
    """The gradient of x. Each channel takes its partner's sine."""
    a, b, cos_a, sin_a, cos_b, sin_b = _rotation(grad_y, **options)
    grad_x = grad_y.astype(np.float64)
    grad_x[..., a] = grad_y[..., a] * cos_a + grad_y[..., b] * sin_b
    grad_x[..., b] = grad_y[..., b] * cos_b - grad_y[..., a] * sin_a
    return grad_x
