from __future__ import annotations

from typing import Any

import numpy as np

from polykern._operator import Tensor
from polykern.layers.base import Layer
from polykern.ops.norm import rms_norm


class RMSNorm(Layer):
    """`rms_norm` with a learnt scale, which starts at 1. `forward` takes its `residual` and `gate`.

    Args:
        offset: The scale is `offset + weight`. Gemma and Qwen3.5 use 1.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        gate_activation: str = "silu",
    ) -> None:
        super().__init__()
        self._check_sizes(hidden_size=hidden_size)
        self.eps, self.offset, self.gate_activation = eps, offset, gate_activation
        self.weight = self._parameter(np.full(hidden_size, 1 - offset))

    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> Any:
        return rms_norm(
            x,
            self.weight,
            eps=self.eps,
            offset=self.offset,
            residual=residual,
            gate=gate,
            gate_activation=self.gate_activation,
        )
