"""A linear layer whose weight is in the stored format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import nn

import polykern as pk
from polykern._operator import Tensor
from polykern.models._probing import agrees, attempt, copy_with, inputs_of, probing, sample
from polykern.models._quantization.no_gradient import a8w8_linear
from polykern.models._quantization.stored import Quantized, quantized_class


class Linear(Quantized):
    """Its state is `qweight`, `scale` and any `bias`."""

    prefixes: ClassVar = {"weight": ""}

    def forward(self, input: Tensor) -> Tensor:
        if self.scheme != "a8w8":
            return pk.weight_only_linear(input, self.qweight, self.scale, self.bias)
        return a8w8_linear(input, self.qweight, self.scale, self.bias)

    def extra_repr(self) -> str:
        channels, size = self.weights()[0].shape
        return f"{size}, {channels}, {self.scheme}"

    @staticmethod
    def is_one(module: Any) -> bool:
        return isinstance(module, nn.Linear) or _is_gpt2s_linear(type(module))

    @staticmethod
    def why_not(module: Any) -> str | None:
        if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
            return "its parent reads its weight, and does not call it"
        if not (_is_gpt2s_linear(type(module)) or _is_plain(module)):
            return f"{type(module).__name__} is not a plain linear layer"
        return None

    @staticmethod
    def is_stored_transposed(module: Any) -> bool:
        return not isinstance(module, nn.Linear)

    @staticmethod
    def products_in(module: Any, *arguments: Any) -> Iterator[tuple[str, int, Tensor]]:
        yield "weight", 0, arguments[0]


# Pickles name it.
QuantizedLinear = quantized_class(Linear, nn.Linear)


def _is_gpt2s_linear(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_plain(module: Any) -> bool:
    """A forward of its own must give the same result, and have no setting that could alter it."""
    if type(module).forward is nn.Linear.forward:
        return not any(hasattr(module, name) for name in ("qweight", "scale", "scheme", "dtype"))
    with probing():
        usual = nn.Linear(16, 8, bias=module.bias is not None)
        has_more = module._modules or module._buffers or len(module._parameters) > 2
        settings = {name for name in vars(module) if name[0] != "_"} - {"forward", *vars(usual)}
        if has_more or settings or inputs_of(module) != (1, 1):
            return False
        for dtype, training in ((torch.float32, True), (torch.bfloat16, False)):
            parameters = dict(usual.to(dtype).named_parameters())
            copy, x = copy_with(module, parameters, {}), 1e4 * sample(2, 3, 16).to(dtype)
            vars(copy).update(training=training, in_features=16, out_features=8)
            y = attempt(type(module).forward, copy, x)
            if not agrees(y, usual(x), 8 * torch.finfo(dtype).eps) or y.dtype != dtype:
                return False
    return True
