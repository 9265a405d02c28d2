"""Makes a static graph order the writes that our operators do in place, and keep them.

A custom operator looks pure to Paddle. So each write stands between two of Paddle's own in-place
assignments, from the tensor to itself. They copy nothing, and every pass respects them.
"""

from __future__ import annotations

from typing import Any

from polykern._operator import Tensor
from polykern.paddle import _private

_MARK = "polykern_write"


def begin(target: Tensor) -> Tensor:
    """Returns `target`, once all that read it earlier have finished."""
    return _private.assign_in_place(target, target)


def finish(target: Tensor, new: Tensor) -> None:
    result = _private.assign_in_place(new, target)
    result.get_defining_op().set_int_array_attr(_MARK, [1])
    if not new.stop_gradient:  # So that a backward pass meets the operator, which refuses it.
        _private.redirect_reads(target, new)


def _results_of_writes(program: Any) -> list[Tensor]:
    return [x for op in program.global_block().ops if _writes(op) for x in op.results()]


def _writes(op: Any) -> bool:
    return op.has_attr(_MARK) or any(_writes(x) for block in op.blocks() for x in block.ops)


# Saving a model drops all that its outputs don't need, which would lose a cache's updates.
_private.keep_when_pruning(_results_of_writes)
