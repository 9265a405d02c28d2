"""The form in which each kind of swap is stated, and the stand-ins for global functions."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from polykern.models._rewriting import Source
from polykern.models._swapping import names_in_forward, own_forward


class Rule(NamedTuple):
    operator: str
    concerns: Callable[[Any], bool]
    # Takes the layer and the models that it is part of.
    why_not: Callable[[Any, list[Any]], str | None]
    rewrite: Callable[[Source], None]


def functions_in(source: Source, pattern: str) -> list[str]:
    return _matching(vars(source.module), source.names, pattern)


def _matching(scope: dict[str, Any], names: tuple[str, ...], pattern: str) -> list[str]:
    found = [name for name in names if re.search(pattern, name) and callable(scope.get(name))]
    return [name for name in found if not isinstance(scope[name], type)]


def functions_of(layer: Any, pattern: str) -> list[str]:
    """The global functions that the layer's forward names."""
    scope = getattr(own_forward(type(layer)), "__globals__", {})
    return _matching(scope, names_in_forward(type(layer)), pattern)


def module_of(layer: Any) -> ModuleType:
    return sys.modules[own_forward(type(layer)).__globals__["__name__"]]


def torch_function(module: ModuleType, name: str) -> Any:
    """transformers' own code for it, without the decorator that looks for fla and the like."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):  # As the `kernels` package wraps it.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


@torch.compiler.assume_constant_result
def why_replaced(module: ModuleType, name: str) -> str | None:
    """The `kernels` package wraps a function, and keeps its meaning."""
    home = getattr(getattr(module, name), "__module__", None) or ""
    is_theirs = home.startswith((module.__name__, "transformers.", "kernels."))
    return None if is_theirs else f"something else has replaced {name}"
