"""Modules whose weights are in the stored format.

A module is converted in place, by giving it a subclass of its own class. So its hooks, whatever
refers to it, and the `isinstance` checks by which PEFT finds layers all keep working.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import nn

import polykern as pk
from polykern._operator import Tensor
from polykern.models._quantization.weight_copy import WeightCopy
from polykern.models._swapping import set_class

BITS = {"a8w8": 8, "w8": 8, "w4": 4}
GROUP_SIZES = (32, 64, 128)
_OWN_ATTRIBUTES = ("scheme", "dtype", "rescaled_by", "is_in_rwkv", "_witness")


class Quantized(nn.Module):
    """Each kind of layer derives from this, and gives the forward pass."""

    # By each weight's name, what comes before "qweight" and "scale" in the names that replace it.
    prefixes: ClassVar[dict[str, str]]
    kind: ClassVar[type[Quantized]]
    float_class: ClassVar[type]

    scheme: str
    dtype: torch.dtype
    rescaled_by = 1.0
    is_in_rwkv = True  # For pickles that do not say.
    _witness: tuple[Tensor, torch.dtype] | None = None

    @staticmethod
    def is_one(module: Any) -> bool:
        """Whether the module is of this kind, in either form."""
        raise NotImplementedError

    @staticmethod
    def scheme_for(requested: str) -> str:
        return requested

    @staticmethod
    def why_not(module: Any) -> str | None:
        """Why a float module of this kind can't take our forward pass."""
        raise NotImplementedError

    @staticmethod
    def is_stored_transposed(module: Any) -> bool:
        """Whether the float module's weights are `[...,K,N]`."""
        raise NotImplementedError

    @staticmethod
    def products_in(module: Any, *arguments: Any) -> Iterator[tuple[str, int, Tensor]]:
        """In a call of a float module: each weight's name, a matrix's number, and its input."""
        raise NotImplementedError

    def weights(self) -> list[Weight]:
        return [x for name in self.prefixes if (x := Weight(self.kind, self, name)).is_quantized]

    def float_dtype(self) -> torch.dtype:
        """PEFT widens a model through its parameters' `data`, which only a parameter shows."""
        witness, seen = self._witness or (None, None)
        return self.dtype if witness is None or witness.dtype == seen else witness.dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.prefixes and (weight := Weight(self.kind, self, name)).is_quantized:
            if not (isinstance(value, WeightCopy) and value.source == weight):
                weight.restore(value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return str(nn.Module.__repr__(self))

    def __reduce_ex__(self, _: Any) -> Any:
        return _blank, (self.kind, self.float_class), self.__getstate__()

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The scales follow a move, and not a change of dtype."""
        scales = [x.stored()[1] for x in self.weights()]
        self.dtype = convert(scales[0].new_empty(0, dtype=self.float_dtype())).dtype
        if self._witness:
            self._witness = self._witness[0], self._witness[0].dtype

        def keeping_scales(x: Tensor) -> Tensor:
            converted = convert(x)
            changed = any(x is scale for scale in scales) and converted.dtype != x.dtype
            return x.to(converted.device) if changed else converted

        return super()._apply(keeping_scales, recurse)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Each weight takes the form that it was saved in, whatever today's defaults are."""
        float_class = self.float_class
        for weight in self.weights():
            floats, scale = state.get(prefix + weight.name), state.get(prefix + weight.keys[1])
            if floats is not None and floats.numel():
                weight.restore(weight.dequantized())
                continue
            state.pop(prefix + weight.name, None)  # A checkpoint's placeholder.
            if scale is not None and scale.shape != weight.stored()[1].shape:
                weight.regroup(scale.shape)
        float_class._load_from_state_dict(self, state, prefix, *rest)  # type: ignore[attr-defined]


class Weight(NamedTuple):
    """One matrix or stack of matrices of a module, in either form."""

    kind: type[Quantized]
    module: Any
    name: str

    @property
    def keys(self) -> tuple[str, str]:
        prefix = self.kind.prefixes[self.name]
        return f"{prefix}qweight", f"{prefix}scale"

    @property
    def is_quantized(self) -> bool:
        return self.keys[0] in self.module._buffers or self.keys[0] in self.module._parameters

    @property
    def shape(self) -> tuple[int, ...]:
        """`[...,N,K]`."""
        if not self.is_quantized:
            return tuple(self.oriented(self.module._parameters[self.name]).shape)
        *leading, size = self.stored()[0].shape
        return (*leading, size * 8 // BITS[self.module.scheme])

    def oriented(self, x: Tensor) -> Tensor:
        """From the float module's layout to `[...,N,K]`, or back."""
        return x.mT if self.kind.is_stored_transposed(self.module) else x

    def stored(self) -> tuple[Tensor, Tensor]:
        return getattr(self.module, self.keys[0]), getattr(self.module, self.keys[1])

    def dequantizer(self) -> Callable[[], Tensor]:
        """It gives what the float module would hold, even once the module has changed."""
        stored, dtype = self.stored(), self.module.float_dtype()
        return lambda: self.oriented(dequantize(*stored, dtype)).contiguous()

    def dequantized(self) -> Tensor:
        return self.dequantizer()()

    def store(self, scheme: str, qweight: Tensor, scale: Tensor, is_in_rwkv: bool) -> None:
        module, dtype = self.module, self.module._parameters[self.name].dtype
        if not isinstance(module, Quantized):
            kind, base = cast(Any, self.kind), module.__class__
            set_class(module, quantized_class(kind, base))
            module.scheme, module.dtype, module.is_in_rwkv = scheme, dtype, is_in_rwkv
        module._parameters[self.name] = None  # Which keeps its place among the parameters.
        for key, tensor in zip(self.keys, (qweight, scale), strict=True):
            module.register_buffer(key, tensor)

    def restore(self, floats: Tensor) -> None:
        """A tensor that is no parameter becomes a frozen one."""
        module = self.module
        if self.is_quantized:
            if "float_class" not in vars(type(module)):
                raise RuntimeError(f"a quantised layer has become a {type(module).__name__} since")
            for key in self.keys:
                delattr(module, key)
            if not module.weights():
                set_class(module, module.float_class)
                for name in _OWN_ATTRIBUTES:
                    vars(module).pop(name, None)
        is_parameter = isinstance(floats, nn.Parameter)
        module._parameters[self.name] = (
            floats if is_parameter else nn.Parameter(floats.detach(), requires_grad=False)
        )

    def rescale(self, factor: float) -> None:
        self.stored()[1].mul_(factor)
        self.module.rescaled_by *= factor

    def regroup(self, shape: tuple[int, ...]) -> None:
        """Makes room for scales of that shape, if they suit the weight."""
        *rows, size = self.shape
        is_grouped = any(list(shape) == [*rows, size / group] for group in GROUP_SIZES)
        if list(shape) == rows or (is_grouped and self.module.scheme != "a8w8"):
            scale = self.stored()[1]
            scale.data = scale.new_zeros(shape)


def dequantize(qweight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix or a stack of them."""
    last = qweight.ndim - 2
    rows = pk.dequantize_weight(qweight.flatten(0, last), scale.flatten(0, last), dtype)
    return rows.unflatten(0, qweight.shape[:-1])


def empty_stored(
    like: Tensor, shape: tuple[int, ...], bits: int, groups: int | None
) -> tuple[Tensor, Tensor]:
    *rows, size = shape
    return (
        like.new_empty((*rows, size * bits // 8), dtype=torch.int8 if bits == 8 else torch.uint8),
        like.new_empty(rows if groups is None else (*rows, groups), dtype=torch.float32),
    )


def quantized_weights(model: Any) -> list[tuple[str, Weight]]:
    """With their modules' names."""
    modules = [(path, x) for path, x in model.named_modules() if isinstance(x, Quantized)]
    return [(path, weight) for path, module in modules for weight in module.weights()]


def is_in_rwkv(model: Any, path: str) -> bool:
    parent = model.get_submodule(path.removesuffix(".base_layer").rpartition(".")[0])
    return any("rwkv" in cls.__name__.lower() for cls in type(parent).__mro__)


def appoint_witnesses(model: Any) -> None:
    """Gives each quantised layer the model's smallest parameter of its dtype. See `float_dtype`."""
    smallest = {x.dtype: x for x in sorted(model.parameters(), key=torch.numel, reverse=True)}
    for _, weight in quantized_weights(model):
        module = weight.module
        module.dtype = dtype = module.float_dtype()
        module._witness = (smallest[dtype], dtype) if dtype in smallest else None


@cache
def quantized_class(kind: Any, base: Any) -> type:
    members = {name: property(partial(_read, name=name)) for name in kind.prefixes}
    others = {"kind": kind, "float_class": base, "__module__": kind.__module__}
    return type(f"Quantized{base.__name__}", (kind, base), members | others)


def _read(module: Any, name: str) -> Any:
    """For the models that reach into their layers."""
    weight = Weight(module.kind, module, name)
    if not weight.is_quantized:
        return module.__getattr__(name)
    return weight.dequantized() if torch.compiler.is_compiling() else WeightCopy(weight)


def _blank(kind: Any, base: Any) -> object:
    return object.__new__(quantized_class(kind, base))
