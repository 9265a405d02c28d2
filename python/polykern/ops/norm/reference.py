from __future__ import annotations

from typing import Any

import numpy as np

from polykern._operator import Array
from polykern.ops.glu.reference import activate


def norm(x: Array, **options: Any) -> dict[str, Array]:
    """y, and with a residual the total. The options are those of `_Norm`."""
    own = _Norm(x, **options)
    y = (own.normal * own.scale + own.bias) * own.gate
    return {"y": y} if options.get("residual") is None else {"y": y, "total": own.total}


def norm_grads(
    grad_y: Array, grad_total: Array | float, x: Array, **options: Any
) -> dict[str, Array]:
    own, rows = _Norm(x, **options), tuple(range(x.ndim - 1))
    ungated = grad_y * own.gate
    scaled = ungated * own.scale
    grad = scaled - own.centered * _mean(scaled) - own.normal * _mean(scaled * own.normal)
    grad = grad / own.rms + grad_total
    return {
        "x": grad,
        "residual": grad,
        "weight": (ungated * own.normal).sum(rows),
        "bias": ungated.sum(rows),
        "gate": grad_y * own.normal * own.scale * own.gate_slope,
    }


def _mean(x: Array) -> Array:
    return np.asarray(x.sum(-1, keepdims=True) / max(x.shape[-1], 1))


class _Norm:
    """Layer norm if `centered`, and otherwise RMS norm."""

    def __init__(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        *,
        centered: bool = False,
        eps: float | None = None,
        offset: float = 0.0,
        residual: Array | None = None,
        gate: Array | None = None,
        gate_activation: str = "silu",
    ) -> None:
        self.centered = centered
        self.total = x if residual is None else x + residual
        deviation = self.total - centered * _mean(self.total)
        eps = (1e-5 if centered else 1e-6) if eps is None else eps
        self.rms = np.sqrt(_mean(deviation**2) + eps)
        self.normal = deviation / self.rms
        self.scale = 1.0 if weight is None else offset + weight
        self.bias = 0.0 if bias is None else bias
        gated: Any = (1.0, 0.0) if gate is None else activate(gate, gate_activation)
        self.gate, self.gate_slope = gated
