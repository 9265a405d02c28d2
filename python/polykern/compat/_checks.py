"""Checks of what a drop-in hands to the library's own operations."""

from __future__ import annotations

from polykern._allocation import DTYPES
from polykern._arguments import wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
from polykern._shim import Shim

SILU = {None: None, "silu": "silu", "swish": "silu"}


def check_floats(function: str, **tensors: Tensor | None) -> Shim:
    """All but the first may be None."""
    first, lead = next(iter(tensors.items()))
    shim = find_shim(function, first, lead)
    for name, tensor in tensors.items():
        if tensor is not None and find_shim(function, name, tensor) is not shim:
            raise TypeError(
                f"{function}: {name} must be {shim.kind} like {first}, got another kind"
            )
        if tensor is not None and shim.dtype(tensor) not in DTYPES:
            raise TypeError(f"{function}: {name} must be one of {DTYPES}, got {shim.dtype(tensor)}")
    return shim


def check_rank(function: str, name: str, tensor: Tensor | None, spelled: str) -> None:
    if tensor is not None and len(tensor.shape) != spelled.count(",") + 1:
        raise wrong_shape(function, name, spelled, tensor)


def silu_or_none(function: str, activation: object) -> str | None:
    if not isinstance(activation, str | None) or activation not in SILU:
        raise NotImplementedError(
            f"{function}: activation must be one of {tuple(SILU)}, got {activation!r}"
        )
    return SILU[activation]
