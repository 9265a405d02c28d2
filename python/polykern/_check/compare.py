"""Runs one case through a library, and measures each result against the reference."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polykern._check.case import Arguments, Case, Named
from polykern._check.drivers import Driver
from polykern._operator import Array

# Relative L2 errors, for each output and each gradient on its own.
TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def relative_error(got: Array, expected: Array, least_norm: float = 0.0) -> float:
    """Absolute where all that is expected is 0. Infinite for a wrong shape or integer, and where
    either side is not finite."""
    if got.shape != expected.shape or not (np.isfinite(got).all() and np.isfinite(expected).all()):
        return float("inf")
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(got, expected) else float("inf")
    return float(
        np.linalg.norm(got - expected) / (max(float(np.linalg.norm(expected)), least_norm) or 1.0)
    )


def rounded(array: Array, dtype: str) -> Array:
    """The float64 values that `dtype` can hold, so that both sides start from the same numbers."""
    if dtype != "bfloat16":
        return array.astype(dtype).astype(np.float64)
    upper_half = array.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
    return upper_half.view(np.float32).astype(np.float64)


def dtype_of(case: Case, name: str, array: Array, dtype: str) -> str:
    if array.dtype.kind != "f":
        return str(array.dtype)
    if name in case.family.single:
        return "float32"
    return dtype if name in case.family.main or dtype == "float64" else "float32"


class Expected(NamedTuple):
    arguments: Arguments
    outputs: Named
    output_grads: Named
    grads: Named


@lru_cache(maxsize=4)
def rounded_arguments(case: Case, dtype: str) -> Arguments:
    arguments = case.build(case.generator("inputs"))
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            arguments[name] = rounded(value, dtype_of(case, name, value, dtype))
    return arguments


@lru_cache(maxsize=4)
def expected(case: Case, dtype: str) -> Expected:
    arguments = rounded_arguments(case, dtype)
    outputs = case.family.reference(**arguments)
    random = case.generator("gradients")
    output_grads = {
        name: rounded(random.normal(size=x.shape), dtype_of(case, name, x, dtype))
        * (name not in case.unused)
        for name, x in outputs.items()
        if x.dtype.kind == "f" and name not in case.family.constant
    }
    grads = case.family.reference_grads(output_grads, **arguments)
    return Expected(arguments, outputs, output_grads, grads)


def measure(
    case: Case,
    dtype: str,
    driver: Driver,
    run: Callable[..., Named] | None = None,
    least_norm: Callable[[str], float] = lambda name: 0.0,
) -> dict[str, float]:
    """The error of each output, and of each gradient if the library has autograd.

    Errors are relative to `least_norm(name)` where the expected values are smaller than that.
    """
    family = case.family
    arguments, outputs, output_grads, grads = expected(case, dtype)
    tracked = family.tracked(arguments) if driver.has_autograd else []
    tensors = {
        name: driver.tensor(value, dtype_of(case, name, value, dtype), name in tracked)
        if isinstance(value, np.ndarray)
        else value
        for name, value in arguments.items()
    }
    results = (run or family.run)(**tensors)

    errors = {}
    for name, output in outputs.items():
        got = family.parts(name, driver.array(results[name]))
        for part, values in family.parts(name, output).items():
            errors[part] = relative_error(got[part], values, least_norm(part))
    if not tracked:
        return errors

    used = {name: grad for name, grad in output_grads.items() if name not in case.unused}
    got_grads = driver.grads(
        [results[name] for name in used],
        [driver.tensor(grad, dtype_of(case, name, grad, dtype)) for name, grad in used.items()],
        [tensors[name] for name in tracked],
    )
    for name, grad in zip(tracked, got_grads, strict=True):
        values = np.zeros_like(grads[name]) if grad is None else driver.array(grad)
        part = f"grad {name}"
        errors[part] = relative_error(values, grads[name], least_norm(part))
    return errors


def misses(errors: dict[str, float], dtype: str) -> dict[str, float]:
    return {name: error for name, error in errors.items() if not error <= TOLERANCES[dtype]}
