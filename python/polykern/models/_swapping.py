"""Changes one module's forward, and leaves its class's other instances alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, update_wrapper
from itertools import count
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from polykern.models._declining import report_to
from polykern.models._report import Report

# Makes the new forward from a class and any options. Pickles name it, and hold the options.
ForwardFor = Callable[..., Callable[..., Any]]

_serial_numbers = count()


def swap_forward(
    report: Report, name: str, module: Any, operator: str, forward_for: ForwardFor, *options: object
) -> None:
    """Gives the module a subclass, which copies, pickles and DataParallel's replicas all keep."""
    base: Any = type(module)
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return report._skip(name, f"{operator}: something else has replaced its forward")
    subclass = _subclass(base, forward_for, *options)

    def undo() -> None:
        if type(module) is not subclass:
            raise RuntimeError(f"undo: {name} has become a {type(module).__name__} since")
        _set_class(module, base)

    _set_class(module, subclass)
    report_to(report, name, module)
    report._swap(name, operator)
    report._undo.append(undo)


def is_swapped(module: Any) -> bool:
    return hasattr(type(module), "_polykern_swapped")


def own_forward(cls: Any) -> Any:
    """The class's forward as its author wrote it, without decorators."""
    return inspect.unwrap(cls.forward)


def names_in_forward(cls: Any) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    code = getattr(own_forward(cls), "__code__", None)
    return code.co_names if code else ()


def with_globals(function: Any, **replaced: object) -> Any:
    """A copy of a function, and of its decorators, in which some global names mean other things.

    The copy stays in its module, where it reads those under new names, so it sees later patches.
    """
    code, closure = function.__code__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_globals(wrapped, **replaced)
        closure = tuple(
            CellType(inner) if _holds(cell, wrapped) else cell for cell in closure or ()
        )
    else:
        renamed = {name: f"_polykern_{name}_{next(_serial_numbers)}" for name in replaced}
        function.__globals__.update({renamed[name]: value for name, value in replaced.items()})
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
    return _copy(function, code, closure)


def _copy(function: Any, code: CodeType, closure: Any) -> Any:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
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


class _EqualToItsBase(type):
    """torch looks its layers up by their exact class, for instance to fuse them."""

    def _key(cls) -> int:
        return id(cls.__base__ if "_polykern_swapped" in vars(cls) else cls)

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls._key() == id(other)

    def __hash__(cls) -> int:
        return hash(cls.__base__) if cls._key() != id(cls) else type.__hash__(cls)


@cache
def _subclass(base: Any, forward_for: ForwardFor, *options: object) -> type:
    recipe = (base, forward_for, *options)
    own = _copy(base.forward, base.forward.__code__, base.forward.__closure__)
    own.__name__ = "_own_forward"  # TorchScript goes by that.
    members = {
        "forward": forward_for(base, *options),
        "_own_forward": own,
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (_blank, recipe, self.__getstate__()),
        "_polykern_swapped": True,
    }
    is_torchs = base.__module__.startswith("torch.") and type(base) is type
    return (_EqualToItsBase if is_torchs else type)(base.__name__, (base,), members)


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))
