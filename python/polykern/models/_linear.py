"""A linear layer whose weight is in the stored format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import polykern as pk
from polykern._operator import Tensor
from polykern.models._no_gradient import a8w8_linear
from polykern.models._weight_copy import WeightCopy

BITS = {"a8w8": 8, "w8": 8, "w4": 4}


class QuantizedLinear(nn.Module):
    """Its state is `qweight`, `scale` and any `bias`."""

    is_in_rwkv = True  # For pickles that do not say.

    def __init__(
        self, scheme: str, qweight: Tensor, scale: Tensor, bias: Tensor, dtype: Any, parent: Any
    ) -> None:
        super().__init__()
        self.scheme, self.out_features = scheme, len(qweight)
        self.in_features = qweight.shape[1] * 8 // BITS[scheme]
        self.dtype, self.rescaled_by = dtype, 1.0
        self.is_in_rwkv = any("rwkv" in cls.__name__.lower() for cls in type(parent).__mro__)
        self.register_buffer("qweight", qweight)
        self.register_buffer("scale", scale)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.scheme != "a8w8":
            return pk.weight_only_linear(input, self.qweight, self.scale, self.bias)
        return a8w8_linear(input, self.qweight, self.scale, self.bias)

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for the models that reach into their layers."""
        copy = pk.dequantize_weight(self.qweight, self.scale, self.dtype).as_subclass(WeightCopy)
        copy.layer = self
        return copy

    def rescale(self, factor: float) -> None:
        self.scale.mul_(factor)
        self.rescaled_by *= factor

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

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """An empty `weight` is a checkpoint's placeholder. A real one would be dropped unseen."""
        weight, errors = state.pop(f"{prefix}weight", None), rest[-1]
        if weight is not None and weight.numel():
            errors.append(f"{prefix}weight can't go into a quantised layer. Load, then quantize.")
        super()._load_from_state_dict(state, prefix, *rest)


def parent_of(model: Any, name: str) -> Any:
    """Past the wrapper of any adapter."""
    return model.get_submodule(name.removesuffix(".base_layer").rpartition(".")[0])


def replace_layer(model: Any, name: str, new: Any) -> None:
    """Also in any plain list through which its parent calls it."""
    old = model.get_submodule(name)
    for held in vars(model.get_submodule(name.rpartition(".")[0])).values():
        if isinstance(held, list):
            held[:] = [new if x is old else x for x in held]
    model.set_submodule(name, new)
