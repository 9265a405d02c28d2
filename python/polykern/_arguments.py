"""Checks of the arguments that Python reads before the core does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from polykern._operator import Tensor


def wrong_shape(function: str, name: str, expected: str, tensor: Tensor) -> ValueError:
    """For the few checks that output shapes rest on. The core makes all the others."""
    return ValueError(f"{function}: {name} must have shape {expected}, got {list(tensor.shape)}")


def refuse_shape(function: str, name: str, expected: str, tensor: Tensor) -> NoReturn:
    raise wrong_shape(function, name, expected, tensor)


def sequence_count(function: str, rows: int, cu_seqlens: Tensor | None) -> int:
    """N: one for each row, or as many as are packed."""
    if cu_seqlens is None:
        return rows
    if len(cu_seqlens.shape) != 1 or cu_seqlens.shape[0] == 0:
        raise wrong_shape(function, "cu_seqlens", "[N+1]", cu_seqlens)
    count: int = cu_seqlens.shape[0] - 1
    return count


def matrix_shape(function: str, name: str, meaning: str, tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2:
        raise wrong_shape(function, name, meaning, tensor)
    return tensor.shape[0], tensor.shape[1]


def check_size(function: str, name: str, size: Any, least: int, most: int) -> None:
    """For an attr that output shapes rest on. While a graph is traced, it may be symbolic."""
    if not isinstance(size, int):
        check_scalars(function, **{name: size})
        if not hasattr(size, "__index__"):
            raise TypeError(f"{function}: {name} must be an int, got {size!r}")
    if size < least or size > most:
        raise ValueError(f"{function}: {name} must be between {least} and {most}, got {size}")


def check_choice(function: str, name: str, value: Any, choices: tuple[int, ...]) -> None:
    check_size(function, name, value, -(2**63), 2**63 - 1)
    if value not in choices:
        raise ValueError(f"{function}: {name} must be one of {choices}, got {value}")


def number_of(function: str, name: str, value: Any, numbers: Mapping[Any, int]) -> int:
    """The core's number for an option that is given by name."""
    if not isinstance(value, str | None) or value not in numbers:
        raise ValueError(f"{function}: {name} must be one of {tuple(numbers)}, got {value!r}")
    return numbers[value]


def activations(*names: str | None) -> dict[str | None, int]:
    """These of the core's activations, with their numbers."""
    return {
        name: (None, "relu", "gelu", "silu", "gelu_tanh", "sigmoid").index(name) for name in names
    }


def check_numbers(function: str, **values: Any) -> None:
    """For options that are worked on before the core sees them."""
    check_scalars(function, **values)
    for name, value in values.items():
        if not isinstance(value, int | float) and not hasattr(value, "__float__"):
            raise TypeError(f"{function}: {name} must be a number, got {value!r}")


def check_scalars(function: str, **values: Any) -> None:
    """For options that are tested or compared, where a tensor gives an error with no name in it."""
    for name, value in values.items():
        if not isinstance(value, (int, float)) and math.prod(getattr(value, "shape", ())) != 1:
            raise TypeError(
                f"{function}: {name} must be a single value, "
                f"got a tensor of shape {list(value.shape)}"
            )


def type_name(value: object) -> str:
    if value is None:
        return "None"
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
