"""Changes one module's forward, and leaves its class's other instances alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from polykern.models._report import Report

# Makes the new forward for a class. It must be a module's own function, which pickle can name.
ForwardFor = Callable[[type], Callable[..., Any]]


def swap_forward(
    report: Report, name: str, module: Any, operator: str, forward_for: ForwardFor
) -> None:
    """Gives the module a subclass, which copies, pickles and DataParallel's replicas all keep."""
    base: Any = type(module)
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return report._skip(name, f"{operator}: something else has replaced its forward")
    subclass = _subclass(base, forward_for)

    def undo() -> None:
        if type(module) is not subclass:
            raise RuntimeError(f"undo: {name} has become a {type(module).__name__} since")
        _set_class(module, base)

    _set_class(module, subclass)
    report._swap(name, operator)
    report._undo.append(undo)


def is_swapped(module: Any) -> bool:
    return hasattr(type(module), "_polykern_swapped")


def names_in_forward(module: Any) -> tuple[str, ...]:
    """The globals and attributes that its class's forward mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def with_globals(function: Any, **replaced: object) -> Any:
    """A copy of a function, and of its decorators, in which some global names mean other things."""
    scope, closure = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_globals(wrapped, **replaced)
        closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in closure)
    else:
        scope = scope | replaced
        del scope["__name__"]  # By which torch.compile would look them up in the real module.
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def _set_class(module: Any, cls: Any) -> None:
    module.__class__ = cls
    if "_old_forward" in vars(module):  # Where the hooks of a device map keep it.
        module._old_forward = MethodType(cls.forward, module)


@cache
def _subclass(base: type, forward_for: ForwardFor) -> type:
    members = {
        "forward": forward_for(base),
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (_blank, (base, forward_for), self.__getstate__()),
        "_polykern_swapped": True,
    }
    return type(base.__name__, (base,), members)


def _blank(base: type, forward_for: ForwardFor) -> object:
    return object.__new__(_subclass(base, forward_for))
