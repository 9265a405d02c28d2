"""polykern's layers, as OneFlow's modules."""

from __future__ import annotations

import sys
from typing import Any

import oneflow as flow

from polykern import layers
from polykern._operator import Array, Tensor
from polykern.layers.base import INITIAL_SCALE
from polykern.oneflow._shim import shim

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


class _Module(layers.Layer, flow.nn.Module):
    _shim = shim

    def _face(self) -> Any:
        return sys.modules[__name__]

    def _parameter(self, values: Array, float32: bool = False) -> Tensor:
        return flow.nn.Parameter(flow.tensor(values, dtype=flow.float32))

    def _random_parameter(self, *shape: int) -> Tensor:
        return flow.nn.Parameter(flow.randn(*shape) * INITIAL_SCALE)

    def _add_buffer(self, name: str, values: Array) -> None:
        self.register_buffer(name, flow.tensor(values, dtype=flow.float32))

    def _linear(
        self, inputs: int, outputs: int, bias: bool = False, values: Array | None = None
    ) -> Any:
        linear = flow.nn.Linear(inputs, outputs, bias)
        linear.weight = self._matrix(inputs, outputs, values)
        if bias:
            flow.nn.init.zeros_(linear.bias)
        return linear

    def _sequence(self, *layers: Any) -> Any:
        return flow.nn.Sequential(*layers)

    def _seed(self) -> int:
        return int(flow.randint(0, 2**31 - 1, (1,)).item())

    def _title(self) -> str:
        # In a graph, self is a proxy.
        return type(self if isinstance(self, _Module) else self.to(flow.nn.Module)).__name__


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
