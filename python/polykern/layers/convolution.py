from __future__ import annotations

from typing import Any

import numpy as np

from polykern._arguments import check_size, number_of
from polykern._operator import Tensor
from polykern.layers.base import Cache, Layer
from polykern.ops.causal_conv1d import ACTIVATIONS, causal_conv1d, causal_conv1d_decode


class ShortConvolution(Layer):
    """A depthwise causal convolution. Its weight is `[hidden_size,1,kernel_size]`, as Conv1d's is.

    Args:
        kernel_size: At most 8.
        activation: None or "silu".
    """

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int = 4,
        bias: bool = False,
        activation: str | None = "silu",
    ) -> None:
        super().__init__()
        self._check_sizes(hidden_size=hidden_size)
        check_size(self._title(), "kernel_size", kernel_size, 1, 8)
        number_of(self._title(), "activation", activation, ACTIVATIONS)
        self.hidden_size, self.kernel_size, self.activation = hidden_size, kernel_size, activation
        self.weight = self._random_parameter(hidden_size, 1, kernel_size)
        self.bias = self._parameter(np.zeros(hidden_size)) if bias else None

    def new_cache(self, batch_size: int, max_length: int | None = None, dtype: Any = None) -> Cache:
        shape = (batch_size, self.kernel_size - 1, self.hidden_size)
        return {"inputs": self._zeros(shape, dtype, self.weight)}

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        valid: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        self._check_input(x, self.hidden_size)
        if cache is not None:
            self._check_cache(cache, ["inputs"], x, cu_seqlens)
        weight, state = self._merged(self.weight), None if cache is None else cache["inputs"]
        options: dict[str, Any] = {"activation": self.activation, "cu_seqlens": cu_seqlens}
        if state is None:
            return causal_conv1d(x, weight, self.bias, valid=valid, **options).y
        if valid is None:
            return causal_conv1d_decode(x, weight, state, self.bias, **options)
        y, last = causal_conv1d(
            x,
            weight,
            self.bias,
            valid=valid,
            initial_state=state,
            output_final_state=True,
            **options,
        )
        self._shim.assign(state, last)
        return y
