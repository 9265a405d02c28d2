"""polykern's layers, as torch's modules."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.functional import grouped_mm

from polykern import layers
from polykern._operator import Array, Tensor
from polykern.layers.base import INITIAL_SCALE
from polykern.ops import glu, moe
from polykern.torch._grouped_mm import has_fast_grouped_mm
from polykern.torch._shim import shim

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


class _Module(layers.Layer, torch.nn.Module):
    _shim = shim

    def _face(self) -> Any:
        return sys.modules[__name__]

    def _parameter(self, values: Array, float32: bool = False) -> Tensor:
        dtype = torch.float32 if float32 else torch.get_default_dtype()
        return torch.nn.Parameter(torch.tensor(values, dtype=dtype))

    def _random_parameter(self, *shape: int) -> Tensor:
        return torch.nn.Parameter(torch.empty(shape).normal_(0, INITIAL_SCALE))

    def _add_buffer(self, name: str, values: Array) -> None:
        self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def _linear(
        self, inputs: int, outputs: int, bias: bool = False, values: Array | None = None
    ) -> Any:
        linear = torch.nn.Linear(inputs, outputs, bias, device="meta")
        linear.weight = self._matrix(inputs, outputs, values)
        linear.bias = torch.nn.Parameter(torch.zeros(outputs)) if bias else None
        return linear

    def _sequence(self, *layers: Any) -> Any:
        return torch.nn.Sequential(*layers)

    def _seed(self) -> int:
        return int(torch.randint(2**62, (), device="cpu"))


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
    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if not has_fast_grouped_mm(x, self.gate_up_proj, self.down_proj):
            return super().forward(x, experts, weights)
        y, rows, offsets = moe.moe_permute(x, experts, len(self.down_proj))
        hidden = grouped_mm(y, self.gate_up_proj.to(y.dtype).mT, offs=offsets[1:])
        hidden = glu.glu(hidden, activation=self.activation)
        results = grouped_mm(hidden, self.down_proj.to(y.dtype).mT, offs=offsets[1:])
        return moe.moe_combine(results, weights, rows)


class Router(layers.Router, _Module):
    __doc__ = layers.Router.__doc__
