"""Defines `torch.ops.polykern.*` from what ops/ declares."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from polykern._operator import Attrs, Operator, Tensors
from polykern.ops import OPERATORS
from polykern.torch._autograd import differentiate
from polykern.torch._private import (
    BelowAutograd,
    DispatchKey,
    DispatchKeySet,
    ExcludingKeys,
    after_autograd_keyset,
)
from polykern.torch._shim import TorchShim, from_torch, to_torch

_ATTR_TYPES = {
    "bool": "bool",
    "float": "float",
    "float?": "float?",
    "int": "SymInt",
    "int?": "SymInt?",
}
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)

# The definitions last as long as this object does.
_library = torch.library.Library("polykern", "DEF")


def register(shim: TorchShim) -> None:
    for op in OPERATORS:
        _register(shim, op)


def _defaults(op: Operator) -> tuple[object, ...]:
    return (None,) * len(op.inputs) + tuple(attr.default for attr in op.attrs)


def _schema(op: Operator) -> str:
    # Defaults may only follow the last argument that has none.
    required = [not spec.optional for spec in op.inputs] + [a.default is ... for a in op.attrs]
    last_required = max(i for i, needed in enumerate(required) if needed)
    declared = [
        f"Tensor{f'(a{i}!)' * spec.written}{'?' * spec.optional} {spec.name}"
        for i, spec in enumerate(op.inputs)
    ] + [f"{_ATTR_TYPES[attr.type]} {attr.name}" for attr in op.attrs]
    arguments = [
        f"{argument}={default}" if i > last_required else argument
        for i, (argument, default) in enumerate(zip(declared, _defaults(op), strict=True))
    ]
    return f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"


def _register(shim: TorchShim, op: Operator) -> None:
    _library.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.polykern, op.name).default
    defaults = _defaults(op)

    def split(arguments: tuple[Any, ...]) -> tuple[Tensors, Attrs]:
        # The dispatcher drops trailing arguments that equal their defaults.
        arguments += defaults[len(arguments) :]
        return arguments[: len(op.inputs)], arguments[len(op.inputs) :]

    def run(*arguments: Any) -> Any:
        return to_torch(shim.launch(op, *split(arguments)))

    def fake(*arguments: Any) -> Any:
        inputs, attrs = split(arguments)
        return to_torch(op.allocate(shim, *inputs, *attrs))

    def autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        def below(op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
            with BelowAutograd():
                lower_keys = keys & after_autograd_keyset
                return from_torch(op, overload.redispatch(lower_keys, *inputs, *attrs))

        inputs, attrs = split(arguments)
        present = [tensor for tensor in inputs if tensor is not None]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in present):
            raise NotImplementedError(f"{op.function} has no forward-mode derivative")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present):
            return to_torch(differentiate(op, inputs, attrs, below, shim.call))
        return to_torch(below(op, inputs, attrs))

    def autocast(*arguments: Any) -> Any:
        inputs, attrs = split(arguments)
        inputs = shim.follow_autocast(op, inputs)
        with ExcludingKeys(_AUTOCAST):
            return overload(*inputs, *attrs)

    _library.impl(op.name, run, "CompositeExplicitAutograd")
    _library.impl(op.name, autograd, "Autograd", with_keyset=True)
    _library.impl(op.name, autocast, "AutocastCPU")
    _library.impl(op.name, autocast, "AutocastCUDA")
    torch.library.register_fake(f"polykern::{op.name}", fake, lib=_library)
