"""What a quantised layer's `weight` gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from polykern._operator import Tensor
from polykern.torch._private import tree_map_only

if TYPE_CHECKING:
    from polykern.models._quantization.stored import Weight


def _update(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A parameter can be written only through `data` or without gradients."""

    def update(self: WeightCopy, *arguments: Any, **keywords: Any) -> Tensor:
        if not self.is_data and not torch.is_grad_enabled():
            raise RuntimeError(
                "a quantised layer's weight is a dequantised copy, so this update would be lost. "
                "Dequantize the layer first, or to work on the copy, clone it."
            )
        updated = method(self.computed(), *arguments, **keywords)
        if self.is_data:
            self.source.restore(updated)
        return updated

    return update


class WeightCopy(torch.Tensor):
    """Its values are computed when they are first used, since models often want only its dtype.

    Writing to it leaves the layer alone. The exception is how adapters are merged: adding or
    copying through `data` makes it a float layer again, as rounding would lose a small update.
    """

    _is_hf_initialized = True  # Or transformers would draw values for it.
    source: Weight
    like: Tensor
    values_if_any: list[Tensor]
    is_data: bool

    def __new__(cls, source: Weight, is_data: bool = False) -> Any:
        one = source.stored()[1].new_empty((), dtype=source.module.float_dtype())
        like = source.oriented(one.expand(source.shape))
        copy = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        copy.source, copy.like, copy.values_if_any, copy.is_data = source, like, [], is_data
        copy._dequantize = source.dequantizer()
        return copy

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls.computed, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    __torch_dispatch__ = __torch_function__

    def computed(self) -> Tensor:
        if not self.values_if_any:
            self.values_if_any.append(self._dequantize())
        return self.values_if_any[0]

    dtype = property(lambda self: self.like.dtype)
    device = property(lambda self: self.like.device)
    shape = property(lambda self: self.like.shape)

    @property
    def data(self) -> Tensor:
        if not self.source.is_quantized:
            return getattr(self.source.module, self.source.name).data
        alias = WeightCopy(self.source, is_data=True)
        alias.values_if_any = self.values_if_any
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        self.source.restore(values)

    add_ = _update(torch.Tensor.add_)
    sub_ = _update(torch.Tensor.sub_)
    addmm_ = _update(torch.Tensor.addmm_)
    copy_ = _update(torch.Tensor.copy_)
    __iadd__ = _update(torch.Tensor.__iadd__)
    __isub__ = _update(torch.Tensor.__isub__)

    def mul_(self, factor: Any) -> Tensor:
        scaled = self.computed().mul_(factor)
        if self._is_rescaling(factor):
            self.source.rescale(factor)
        return scaled

    def div_(self, divisor: Any, **keywords: Any) -> Tensor:
        scaled = self.computed().div_(divisor, **keywords)
        if self._is_rescaling(divisor):
            self.source.rescale(1 / divisor)
        return scaled

    def _is_rescaling(self, factor: Any) -> bool:
        """RWKV does that when it changes mode, by powers of two, and needs it to take effect."""
        is_power = type(factor) is int and factor > 0 and factor.bit_count() == 1
        is_in_rwkv = self.source.is_quantized and self.source.module.is_in_rwkv
        return is_power and is_in_rwkv and not torch.is_grad_enabled()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)
