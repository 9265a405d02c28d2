from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern._arguments import check_size
from polykern._operator import Tensor
from polykern.layers.base import Cache, Layer
from polykern.ops.causal_conv1d import causal_conv1d
from polykern.ops.wkv import wkv


class RwkvTimeMix(Layer):
    """RWKV-4's time mixing, with the parameter names of transformers' `RwkvSelfAttention`.

    Args:
        layer_idx: With `num_layers`, it sets the initial decays and mixes.
    """

    def __init__(self, hidden_size: int, layer_idx: int = 0, num_layers: int = 1) -> None:
        super().__init__()
        self._check_sizes(hidden_size=hidden_size, num_layers=num_layers)
        check_size(self._title(), "layer_idx", layer_idx, 0, num_layers - 1)
        self.hidden_size = hidden_size
        depth, remaining = layer_idx / max(num_layers - 1, 1), 1 - layer_idx / num_layers
        channels = np.arange(hidden_size)
        ramp = (channels / hidden_size)[None, None]
        speeds = np.linspace(0, 1, hidden_size) ** (0.7 + 1.3 * depth)
        self.time_decay = self._parameter(8 * speeds - 5, float32=True)
        self.time_first = self._parameter(
            math.log(0.3) + ((channels + 1) % 3 - 1) / 2, float32=True
        )
        self.time_mix_key = self._parameter(ramp**remaining)
        self.time_mix_value = self._parameter(ramp**remaining + 0.3 * depth)
        self.time_mix_receptance = self._parameter(ramp ** (remaining / 2))

        square = (hidden_size, hidden_size)
        orthogonal = np.linalg.qr(self._generator().normal(size=square))[0]
        self.key = self._linear(*square, values=np.zeros(square))
        self.value = self._linear(*square, values=orthogonal)
        self.receptance = self._linear(*square, values=np.zeros(square))
        self.output = self._linear(*square, values=np.zeros(square))

    def new_cache(self, batch_size: int, max_length: int | None = None, dtype: Any = None) -> Cache:
        """`dtype` is that of x, which autocast leaves alone here."""
        mix, width = self.time_mix_key, self.hidden_size
        return {
            "inputs": self._zeros((batch_size, 1, width), dtype, mix),
            "state": self._zeros((batch_size, 3, width), self._state_dtype(mix), mix),
        }

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        valid: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        self._check_input(x, self.hidden_size)
        if cache is not None:
            self._check_cache(cache, ["inputs", "state"], x, cu_seqlens)
        shim, sequences = self._shim, {"cu_seqlens": cu_seqlens, "valid": valid}
        before, state = (None, None) if cache is None else (cache["inputs"], cache["state"])

        # Blending a token with the one before is a convolution, which knows where sequences start.
        blends = []
        for mix in (self.time_mix_key, self.time_mix_value, self.time_mix_receptance):
            weight = shim.library.stack([1 - mix.flatten(), mix.flatten()], 1)
            blend, last = causal_conv1d(
                x, weight, initial_state=before, output_final_state=cache is not None, **sequences
            )
            blends.append(blend)
        k, v, r = self.key(blends[0]), self.value(blends[1]), self.receptance(blends[2])
        y, state = wkv(self.time_decay, self.time_first, k, v, state, **sequences)
        if cache is not None:
            shim.assign(cache["inputs"], last)
            shim.assign(cache["state"], state)
        return self.output(shim.library.sigmoid(r) * y)
