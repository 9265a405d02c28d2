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
from polykern.torch._shim import TorchShim, from_torch, in_schema_order, to_torch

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
    return tuple(in_schema_order(op, [None] * len(op.inputs), [a.default for a in op.attrs]))


def _schema(op: Operator) -> str:
    # Defaults may only follow the last argument that has none.
    required = in_schema_order(
        op, [not spec.optional for spec in op.inputs], [a.default is ... for a in op.attrs]
    )
    last_required = max(i for i, needed in enumerate(required) if needed)
    tensors = [
        f"Tensor{f'(a{i}!)' * spec.written}{'?' * spec.optional} {spec.name}"
        for i, spec in enumerate(op.inputs)
    ]
    declared = in_schema_order(op, tensors, [f"{_ATTR_TYPES[a.type]} {a.name}" for a in op.attrs])
    arguments = [
        f"{argument}={default}" if i > last_required else argument
        for i, (argument, default) in enumerate(zip(declared, _defaults(op), strict=True))
    ]
    return f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"


def _register(shim: TorchShim, op: Operator) -> None:
    _library.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.polykern, op.name).default
    defaults = _defaults(op)
    places = [op.schema_order.index(place) for place in range(len(defaults))]

    def split(arguments: tuple[Any, ...]) -> tuple[Tensors, Attrs]:
        # The dispatcher drops trailing arguments that equal their defaults.
        arguments += defaults[len(arguments) :]
        arguments = tuple([arguments[place] for place in places])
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
                ordered = in_schema_order(op, inputs, attrs)
                return from_torch(op, overload.redispatch(lower_keys, *ordered))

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
            return overload(*in_schema_order(op, inputs, attrs))

    _library.impl(op.name, run, "CompositeExplicitAutograd")
    _library.impl(op.name, autograd, "Autograd", with_keyset=True)
    _library.impl(op.name, autocast, "AutocastCPU")
    _library.impl(op.name, autocast, "AutocastCUDA")
    torch.library.register_fake(f"polykern::{op.name}", fake, lib=_library)
