"""polykern's layers, as Paddle's layers."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import paddle
from paddle.nn import initializer

from polykern import layers
from polykern._operator import Array, Tensor
from polykern.layers.base import INITIAL_SCALE
from polykern.paddle._shim import shim

__all__ = [
    "Attention",
    "GatedDeltaNet",
    "GatedMLP",
    "KimiDeltaAttention",
    "MixtureOfExperts",
    "RMSNorm",
    "RwkvTimeMix",
    "ShortConvolution",
]


@paddle.jit.marker.unified  # So that to_static takes each as one step, like Paddle's own.
class _Module(layers.Layer, paddle.nn.Layer):
    _shim = shim

    def _face(self) -> Any:
        return sys.modules[__name__]

    def _parameter(self, values: Array, float32: bool = False) -> Tensor:
        dtype = "float32" if float32 else paddle.get_default_dtype()
        start = initializer.Assign(values.astype("float64" if dtype == "float64" else "float32"))
        return self.create_parameter(values.shape, dtype=dtype, default_initializer=start)

    def _random_parameter(self, *shape: int) -> Tensor:
        start, dtype = initializer.Normal(0, INITIAL_SCALE), paddle.get_default_dtype()
        return self.create_parameter(shape, dtype=dtype, default_initializer=start)

    def _add_buffer(self, name: str, values: Array) -> None:
        if paddle.in_dynamic_mode():
            self.register_buffer(name, paddle.to_tensor(values, "float32"))
        else:  # A static program has no buffers.
            fixed = paddle.ParamAttr(initializer=initializer.Assign(values), trainable=False)
            setattr(self, name, self.create_parameter(values.shape, fixed, "float32"))

    def _linear(
        self, inputs: int, outputs: int, bias: bool = False, values: Array | None = None
    ) -> Any:
        return _Linear(inputs, outputs, bias, values)

    def _sequence(self, *layers: Any) -> Any:
        return paddle.nn.Sequential(*layers)

    def _seed(self) -> int:
        with paddle.base.dygraph.guard():
            return int(paddle.randint(0, 2**31 - 1, []))


class _Linear(_Module):
    """Paddle's own has the transposed weight, so other frameworks' checkpoints would not load."""

    def __init__(self, inputs: int, outputs: int, bias: bool, values: Array | None) -> None:
        super().__init__()
        self.weight = self._matrix(inputs, outputs, values)
        self.bias = self._parameter(np.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = paddle.matmul(x, self.weight, transpose_y=True)
        return y if self.bias is None else y + self.bias.astype(y.dtype)


class Attention(layers.Attention, _Module):
    __doc__ = layers.Attention.__doc__


class GatedDeltaNet(layers.GatedDeltaNet, _Module):
    __doc__ = layers.GatedDeltaNet.__doc__


class GatedMLP(layers.GatedMLP, _Module):
    __doc__ = layers.GatedMLP.__doc__


class KimiDeltaAttention(layers.KimiDeltaAttention, _Module):
    __doc__ = layers.KimiDeltaAttention.__doc__


class MixtureOfExperts(layers.MixtureOfExperts, _Module):
    __doc__ = layers.MixtureOfExperts.__doc__


class RMSNorm(layers.RMSNorm, _Module):
    __doc__ = layers.RMSNorm.__doc__


class RwkvTimeMix(layers.RwkvTimeMix, _Module):
    __doc__ = layers.RwkvTimeMix.__doc__


class ShortConvolution(layers.ShortConvolution, _Module):
    __doc__ = layers.ShortConvolution.__doc__


class Experts(layers.Experts, _Module):
    __doc__ = layers.Experts.__doc__


class Router(layers.Router, _Module):
    __doc__ = layers.Router.__doc__
