"""Makes a static graph order the writes that our operators do in place.

A custom operator looks pure to Paddle. So each write stands between two of Paddle's own in-place
assignments, from the tensor to itself. They copy nothing, and the executor orders them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from polykern._operator import Tensor
from polykern.paddle import _nodes, _private

_MARK = "polykern_write"
# The names of operators that work in place end in an underscore.
_NOT_READERS = ("_", ".shape", ".shape64", ".while", ".yield")


def assign(target: Tensor, new: Tensor) -> None:
    source = target.get_defining_op()
    if source is not None and source.name() in ("pd_op.data", "builtin.parameter"):
        _copy_for_earlier_readers(target)
    _private.assign_in_place(new, target).get_defining_op().set_int_array_attr(_MARK, [1])


def _copy_for_earlier_readers(target: Tensor) -> None:
    """Or Paddle would give a later reader the result of an earlier one that looks alike."""
    for user, operand in _nodes.uses(target):
        # A view must stay one, so that to_static sees it and refuses the write.
        is_view = user.name() in _private.VIEW_OPERATORS
        if not (is_view or _nodes.is_ours(user) or user.name().endswith(_NOT_READERS)):
            with _nodes.inserting_before(operand.owner()):
                operand.set_source(_nodes.opaque(target, copy=True))


def assignments_in(op: Any) -> Iterator[Any]:
    """The operation itself if `assign` made it, and those in its branches and loops."""
    if op.has_attr(_MARK):
        yield op
    for block in op.blocks():
        for inner in block.ops:
            yield from assignments_in(inner)
