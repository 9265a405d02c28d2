"""Makes a static graph order the writes that our operators do in place.

A custom operator looks pure to Paddle. So each write stands between two of Paddle's own in-place
assignments, from the tensor to itself. They copy nothing, and the executor orders them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from polykern._operator import Tensor
from polykern.paddle import _private

_MARK = "polykern_write"


def assign(target: Tensor, new: Tensor) -> None:
    _private.assign_in_place(new, target).get_defining_op().set_int_array_attr(_MARK, [1])


def assignments_in(op: Any) -> Iterator[Any]:
    """The operation itself if `assign` made it, and those in its branches and loops."""
    if op.has_attr(_MARK):
        yield op
    for block in op.blocks():
        for inner in block.ops:
            yield from assignments_in(inner)
