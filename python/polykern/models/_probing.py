"""Tries a layer's own code on small CPU tensors, to find out what it computes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from polykern._kernel_choice import overriding
from polykern._operator import Tensor
from polykern.torch._private import without_modes


@contextmanager
def probing() -> Iterator[None]:
    """Sets aside whatever the caller has switched on, and leaves its random state alone."""
    with (
        without_modes(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng([]),
        overriding(None),
    ):
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """None if it raises. It is then another function than we took it for, whatever it raised."""
    try:
        return function(*arguments, **keywords)
    except Exception:
        return None


def agrees(got: Any, expected: Tensor, tolerance: float = 2e-5) -> bool:
    """Each element is judged by its own size, and by the usual size in its row."""
    if not torch.is_tensor(got) or got.shape != expected.shape:
        return False
    sizes = expected.detach().abs()
    allowed = tolerance * (sizes + sizes.mean(-1, keepdim=True))
    return bool(((got - expected).abs() <= allowed).all())


def copy_with(module: Any, parameters: dict[str, Tensor], children: dict[str, Any]) -> Any:
    """A shallow copy, which has only these parameters and children."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters=dict.fromkeys(module._parameters) | parameters)
    vars(copy).update(_modules=dict(module._modules) | children)
    return copy


def settings_of(module: Any) -> tuple[tuple[str, Any], ...]:
    """With its class, these and its shapes decide what a layer without children computes."""
    simple = (bool, int, float, str, type(None))
    return tuple(
        (
            name,
            value
            if isinstance(value, simple)
            else repr(value)
            if isinstance(value, tuple)
            else id(value),
        )
        for name, value in vars(module).items()
        if not name.startswith("_")
    )


def inputs_of(module: Any) -> tuple[int, int]:
    """How many arguments its forward needs, and how many it takes."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    needed = [x for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
    return len(needed), len(parameters)


class Call(NamedTuple):
    name: str
    x: Tensor
    y: Tensor


class Projection:
    """Stands in for a linear layer. It gives random numbers, and notes each call."""

    def __init__(self, name: str, width: int, scale: float, calls: list[Call]) -> None:
        self.name, self.out_features, self.scale, self.calls = name, width, scale, calls

    def __call__(self, x: Tensor) -> Tensor:
        y = self.scale * sample(*x.shape[:-1], self.out_features)
        self.calls.append(Call(self.name, x, y.clone()))
        return y


def projections_of(module: Any) -> dict[str, Any]:
    return {
        name: child
        for name, child in module.named_children()
        if hasattr(child, "in_features") and hasattr(child, "out_features")
    }


def run_with_projections(
    module: Any, x: Tensor, scale: float, parameters: dict[str, Tensor], training: bool
) -> tuple[Any, list[Call]]:
    """Its result without dropout, or None if it raises, and its calls of its linear layers."""
    calls: list[Call] = []
    children: dict[str, Any] = {
        name: copy_with(x, {}, {}).forward for name, x in module.named_children()
    }
    children |= {
        name: torch.clone for name, x in module.named_children() if type(x) is torch.nn.Dropout
    }
    for name, child in projections_of(module).items():
        children[name] = Projection(name, child.out_features, scale, calls)
    copy = copy_with(module, parameters, children)
    vars(copy)["training"] = training
    return attempt(type(module).forward, copy, x.clone()), calls
