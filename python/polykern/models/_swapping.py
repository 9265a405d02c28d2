"""Changes one module's forward, and leaves its class's other instances alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch

from polykern.models._declining import report_to
from polykern.models._report import Report
from polykern.models._rewriting import copy_function, names_in_code
from polykern.torch._private import has_hooks

# Makes the new forward from a class and any options. Pickles name it, and hold the options.
ForwardFor = Callable[..., Callable[..., Any]]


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
        set_class(module, base)

    set_class(module, subclass)
    report_to(report, name, module)
    report._swap(name, operator)
    report._undo.append(undo)


def is_swapped(module: Any) -> bool:
    return hasattr(type(module), "_polykern_options")


def own_forward(cls: Any) -> Any:
    """The class's forward as its author wrote it, without decorators."""
    return inspect.unwrap(cls.forward)


def names_in_forward(cls: Any) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    code = getattr(own_forward(cls), "__code__", None)
    return names_in_code(code) if code else ()


def options_of(module: Any) -> tuple[Any, ...]:
    """Those that it was swapped with, or none."""
    options: tuple[Any, ...] = getattr(type(module), "_polykern_options", ())
    return options


def is_watched(module: Any) -> bool:
    """Whether anything would notice if we did its work without calling it."""
    return bool(has_hooks(module) or "forward" in vars(module))


def is_plain_linear(module: Any) -> bool:
    is_linear = type(module) is torch.nn.Linear and not is_watched(module)
    return is_linear and type(module.weight) in (torch.nn.Parameter, torch.Tensor)


def with_own_argument_names(forward: Any, base: Any) -> Callable[..., Any]:
    """Callers may name the argument as the class's own forward does."""
    names = tuple(inspect.signature(base.forward).parameters)
    code = forward.__code__.replace(co_varnames=names)
    renamed: Callable[..., Any] = copy_function(forward, code, None)
    return renamed


def set_class(module: Any, cls: Any) -> None:
    module.__class__ = cls
    if "_old_forward" in vars(module):  # Where the hooks of a device map keep it.
        module._old_forward = MethodType(cls.forward, module)


class _EqualToItsBase(type):
    """torch looks its layers up by their exact class, for instance to fuse them."""

    def _key(cls) -> int:
        return id(cls.__base__ if "_polykern_options" in vars(cls) else cls)

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls._key() == id(other)

    def __hash__(cls) -> int:
        return hash(cls.__base__) if cls._key() != id(cls) else type.__hash__(cls)


@cache
def _subclass(base: Any, forward_for: ForwardFor, *options: object) -> type:
    recipe = (base, forward_for, *options)
    own = copy_function(base.forward, base.forward.__code__, base.forward.__closure__)
    own.__name__ = "_own_forward"  # TorchScript goes by that.
    members = {
        "forward": forward_for(base, *options),
        "_own_forward": own,
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (_blank, recipe, self.__getstate__()),
        "_polykern_options": options,
    }
    is_torchs = base.__module__.startswith("torch.") and type(base) is type
    return (_EqualToItsBase if is_torchs else type(base))(base.__name__, (base,), members)


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))
