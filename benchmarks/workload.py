"""What a benchmark is made of."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from polykern._check.compare import TOLERANCES, relative_error
from polykern._operator import Array

Tensor = Any
# Returns a tensor or several. The backward pass goes through those that need a gradient.
Run = Callable[[], Any]


@dataclass
class Setup:
    ours: Run
    # Raises if `ours` is wrong, before anything is timed.
    check: Callable[[], None]
    # Each returns what to time, or raises ImportError if its library is not installed.
    peers: dict[str, Callable[[], Run]] = field(default_factory=dict)
    # The fewest bytes that the forward pass, and both passes, must move.
    least_bytes: Sequence[int] = ()
    # With these, forward + backward is timed as well.
    differentiated: Sequence[Tensor] = ()
    # To force, in place of the one that polykern would choose.
    kernel: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    device: str
    setup: Callable[[str], Setup]


def kimi_linear_without_fla() -> Any:
    """transformers' module, which on being imported would swap its own KDA for fla's."""
    fla = sys.modules.get("fla")
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        return import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    finally:
        del sys.modules["fla"]
        sys.modules.update({"fla": fla} if fla else {})


def compiled(function: Callable[..., Any], *arguments: Any) -> Run:
    return partial(torch.compile(function, dynamic=False), *arguments)


def array(tensor: Tensor) -> Array:
    return np.asarray(tensor.detach().cpu().double().numpy())


def require_close(name: str, got: Tensor, expected: Array, dtype: torch.dtype) -> None:
    error = relative_error(array(got), expected)
    if error > TOLERANCES[str(dtype).removeprefix("torch.")]:
        raise AssertionError(f"{name} is {error:.1e} away from the float64 reference")
