"""What a quantised layer's `weight` gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from polykern._operator import Tensor
from polykern.torch._private import no_torch_function


def _refuse_update(*_: object) -> NoReturn:
    raise RuntimeError(
        "a quantised layer's weight is a dequantised copy, so this update would be lost. Merge "
        "adapters before quantize, or undo it first. To work on the copy, clone it."
    )


def _unless_an_update(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A parameter can be written only through `data` or without gradients."""

    def checked(self: WeightCopy, *arguments: Any, **keywords: Any) -> Tensor:
        if self.is_data or not torch.is_grad_enabled():
            _refuse_update()
        return method(self, *arguments, **keywords)

    return checked


class WeightCopy(torch.Tensor):
    """Writing to it leaves the layer alone, and so the ways to merge an adapter raise."""

    __torch_function__ = no_torch_function
    _is_hf_initialized = True  # Or transformers would draw values for it.
    is_data = False
    layer: Any

    def _data(self) -> Tensor:
        alias = self.as_subclass(WeightCopy)
        alias.layer, alias.is_data = self.layer, True
        return alias

    data = property(_data, _refuse_update)
    add_ = _unless_an_update(torch.Tensor.add_)
    sub_ = _unless_an_update(torch.Tensor.sub_)
    addmm_ = _unless_an_update(torch.Tensor.addmm_)
    copy_ = _unless_an_update(torch.Tensor.copy_)
    __iadd__ = _unless_an_update(torch.Tensor.__iadd__)
    __isub__ = _unless_an_update(torch.Tensor.__isub__)

    def mul_(self, factor: Any) -> Tensor:
        if self._is_rescaling(factor):
            self.layer.rescale(factor)
        return super().mul_(factor)

    def div_(self, divisor: Any, **keywords: Any) -> Tensor:
        if self._is_rescaling(divisor):
            self.layer.rescale(1 / divisor)
        return super().div_(divisor, **keywords)

    def _is_rescaling(self, factor: Any) -> bool:
        """RWKV does that when it changes mode, by powers of two, and needs it to take effect."""
        is_power = type(factor) is int and factor > 0 and factor.bit_count() == 1
        return is_power and self.layer.is_in_rwkv and not torch.is_grad_enabled()
