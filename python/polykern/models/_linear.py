"""A linear layer whose weight is in the stored format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import polykern as pk
from polykern._operator import GradientError, Tensor

BITS = {"a8w8": 8, "w8": 8, "w4": 4}


class QuantizedLinear(nn.Module):
    """Its state is `qweight`, `scale` and any `bias`."""

    def __init__(
        self, scheme: str, qweight: Tensor, scale: Tensor, bias: Tensor, dtype: Any
    ) -> None:
        super().__init__()
        self.scheme, self.out_features = scheme, len(qweight)
        self.in_features = qweight.shape[1] * 8 // BITS[scheme]
        self.dtype, self.rescaled_by = dtype, 1.0
        self.register_buffer("qweight", qweight)
        self.register_buffer("scale", scale)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.scheme != "a8w8":
            return pk.weight_only_linear(input, self.qweight, self.scale, self.bias)
        if torch.is_grad_enabled():
            return _WithoutGradient.apply(input, self.qweight, self.scale, self.bias)
        return pk.a8w8_linear(input, self.qweight, self.scale, self.bias)

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for the models that reach into their layers."""
        copy = pk.dequantize_weight(self.qweight, self.scale, self.dtype).as_subclass(_WeightCopy)
        copy.layer = self
        return copy

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.scheme}"

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The scale follows a move, and not a change of dtype."""
        self.dtype = convert(torch.empty(0, dtype=self.dtype, device=self.scale.device)).dtype

        def keeping_scale(x: Tensor) -> Tensor:
            converted = convert(x)
            changed = x is self.scale and converted.dtype != x.dtype
            return x.to(converted.device) if changed else converted

        return super()._apply(keeping_scale, recurse)


class _WeightCopy(torch.Tensor):
    """RWKV rescales weights in place when it changes mode. That must reach the layer."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    layer: QuantizedLinear

    def mul_(self, factor: float) -> Tensor:
        self.layer.scale.mul_(float(factor))
        self.layer.rescaled_by *= factor
        return super().mul_(factor)

    def div_(self, divisor: float) -> Tensor:
        return self.mul_(1 / divisor)


class _WithoutGradient(torch.autograd.Function):
    """Models are often run without `no_grad`, so only a backward pass raises."""

    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Tensor:
        return pk.a8w8_linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise GradientError('a layer quantised as "a8w8" has no gradient. Use "w8" to train.')
