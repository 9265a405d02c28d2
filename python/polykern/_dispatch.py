"""Finds the shim for a call's tensors, importing it at first use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any

from polykern._arguments import type_name

if TYPE_CHECKING:
    from polykern._operator import Operator, Tensors
    from polykern._shim import Shim

_SHIM_MODULES = {
    "torch": "polykern.torch._shim",
    "paddle": "polykern.paddle._shim",
    "oneflow": "polykern.oneflow._shim",
    "numpy": "polykern._arrays.numpy",
    "cupy": "polykern._arrays.cupy",
}
_OPERATORS = ("polykern.ops.", "polykern.compat.")
_shims: dict[type, Shim] = {}
# True while a call, and not the user, imports a shim.
is_implicit_import = ContextVar("polykern_is_implicit_import", default=False)


class _TracedWhole:
    """What `paddle.jit.marker.unified` attaches to a function. Ours needs no import of Paddle."""

    def need_transform(self, mode: object) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def trace_whole(namespace: Mapping[str, Any]) -> None:
    """Makes `paddle.jit.to_static` take each public operator as one step, and not translate it."""
    for name in namespace["__all__"]:
        public = namespace[name]
        members = [getattr(public, x) for x in vars(public)] if type(public) is type else [public]
        for member in members:
            if isinstance(member, FunctionType) and member.__module__.startswith(_OPERATORS):
                vars(member)["___jit_transform_options___"] = _TracedWhole()


def compile_call(op: Operator) -> Callable[..., Tensors]:
    """Makes `op.call`. It is written out, since passing `**arguments` on costs a microsecond."""
    inputs, attrs = ("".join(f"{spec.name}, " for spec in specs) for specs in (op.inputs, op.attrs))
    source = (
        f"def call(*, {inputs}{attrs}):\n"
        f"    return shim_for(op, {op.inputs[op.lead].name}).call(op, ({inputs}), ({attrs}))"
    )
    scope: dict[str, Any] = {"op": op, "shim_for": shim_for}
    exec(compile(source, f"<call of {op.name}>", "exec"), scope)
    call: Callable[..., Tensors] = scope["call"]
    call.__kwdefaults__ = op.Arguments()._asdict()
    return call


def shim_for(op: Operator, lead: object) -> Shim:
    # torch.compile traces this function, and must not see the cache or sys.modules, which change.
    # It does run the imports, which is how a first call inside it registers the operators.
    if hasattr(type(lead), "__torch_function__") and _torch_is_compiling():
        from polykern.torch._shim import shim as torch_shim

        return torch_shim

    shim = _shims.get(type(lead))
    if shim is None:
        shim = find_shim(op.function, op.inputs[op.lead].name, lead)
    return shim


def _torch_is_compiling() -> bool:
    import torch

    is_compiling: bool = torch.compiler.is_dynamo_compiling()
    return is_compiling


def find_shim(function: str, argument: str, tensor: object) -> Shim:
    libraries = [base.__module__.partition(".")[0] for base in type(tensor).__mro__]
    shims = [_import_shim(name) for name in libraries if name in _SHIM_MODULES]
    if not shims or not isinstance(tensor, shims[0].tensor_types):
        raise TypeError(
            f"{function}: {argument} must be a torch, Paddle or OneFlow tensor "
            f"or a NumPy or CuPy array, got {type_name(tensor)}"
        )
    _shims[type(tensor)] = shims[0]
    return _shims[type(tensor)]


def _import_shim(library: str) -> Shim:
    token = is_implicit_import.set(True)
    try:
        shim: Shim = import_module(_SHIM_MODULES[library]).shim
    finally:
        is_implicit_import.reset(token)
    return shim
