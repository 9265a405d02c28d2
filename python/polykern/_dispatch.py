"""Finds the shim for a call's tensors, importing it at first use."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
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
_shims: dict[type, Shim] = {}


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
    # Paddle's to_static would move this test out of a branch, and leave the import behind.
    import torch

    is_compiling: bool = torch.compiler.is_dynamo_compiling()
    return is_compiling


def find_shim(function: str, argument: str, tensor: object) -> Shim:
    # Paddle's to_static rewrites this at a first call, and trips over returns inside a loop.
    libraries = [base.__module__.partition(".")[0] for base in type(tensor).__mro__]
    shims = [import_module(_SHIM_MODULES[name]).shim for name in libraries if name in _SHIM_MODULES]
    if not shims or not isinstance(tensor, shims[0].tensor_types):
        raise TypeError(
            f"{function}: {argument} must be a torch, Paddle or OneFlow tensor "
            f"or a NumPy or CuPy array, got {type_name(tensor)}"
        )
    _shims[type(tensor)] = shims[0]
    return _shims[type(tensor)]
