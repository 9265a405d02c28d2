"""What a table of cases is made of."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polykern._operator import Array

Arguments = dict[str, Any]
Named = dict[str, Any]

DTYPES = ("float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True, eq=False)
class Family:
    """How to call an operator and its reference, with everything passed and returned by name."""

    name: str
    run: Callable[..., Named]
    reference: Callable[..., Named]
    # Takes the gradients of the outputs and then the arguments.
    reference_grads: Callable[..., Named]
    # The inputs and outputs that have the dtype under test. Other floats are float32 or float64.
    main: Sequence[str]
    differentiable: Sequence[str]
    # Floating outputs that carry no gradient.
    constant: Sequence[str] = ()
    # Floats that are float32 even beside float64.
    single: Sequence[str] = ()
    # Splits an output into the parts to compare, where several forms of it are equally right.
    parts: Callable[[str, Array], Named] = lambda name, output: {name: output}

    def tracked(self, arguments: Arguments) -> list[str]:
        """Those of a case's arrays that have gradients."""
        given = [name for name in self.differentiable if name in arguments]
        return [name for name in given if np.asarray(arguments[name]).dtype != bool]


@dataclass(frozen=True, eq=False)
class Case:
    family: Family
    name: str
    build: Callable[[np.random.Generator], Arguments]
    # Whether every framework runs it, as well as every kernel.
    everywhere: bool = False
    # Outputs that no gradient comes back through.
    unused: Sequence[str] = ()
    dtypes: Sequence[str] = DTYPES

    def __str__(self) -> str:
        return f"{self.family.name}-{self.name}"

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(f"{self}/{purpose}".encode()))


def copy_of(tensor: Any) -> Any:
    """For an operator to write to. OneFlow has no arithmetic on bfloat16 to make one with."""
    return tensor.clone() if hasattr(tensor, "clone") else copy.copy(tensor)
