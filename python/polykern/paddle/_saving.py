"""Keeps writes in place alive in a saved model.

Saving drops all that the outputs don't need. A predictor then computes once, as it loads, all that
rests on parameters and constants alone, even if those are written to.
"""

from __future__ import annotations

from typing import Any

import paddle

from polykern._description import Traced, passing_on
from polykern._operator import Tensor
from polykern.paddle import _adapter, _private
from polykern.paddle._writes import assignments_in

_NEVER_FOLDED = ("pd_op.data", "pd_op.assign_value")


def prepare(program: Any) -> list[Tensor]:
    """Returns the values that must be kept."""
    writers = [op for op in program.global_block().ops if any(assignments_in(op))]
    with paddle.static.program_guard(program):
        for assignment in [each for op in writers for each in assignments_in(op)]:
            target = assignment.operand_source(1)
            if _would_be_folded(target.get_defining_op()):
                (_protect_buffer if target.persistable else _protect_temporary)(target)
    return [result for op in writers for result in op.results()]


def _would_be_folded(op: Any) -> bool:
    pending, seen = [op], set()
    while pending:
        op = pending.pop()
        if op is None or op.name() in _NEVER_FOLDED:
            return False
        if op.id() not in seen:
            seen.add(op.id())
            pending += [x.get_defining_op() for x in op.operands_source() if x.initialized()]
    return True


def _uses(value: Tensor) -> list[tuple[Any, Any]]:
    return [(op, x) for op in value.all_used_ops() for x in op.operands() if x.source().is_same(value)]


def _protect_temporary(target: Tensor) -> None:
    """Each run must write to a fresh one."""
    uses = _uses(target)
    paddle.pir.set_insertion_point_after(target.get_defining_op())
    fresh = _unfoldable(target, copy=True)
    for _, use in uses:
        use.set_source(fresh)


def _protect_buffer(buffer: Tensor) -> None:
    """Each run must read it anew."""
    for op, use in _uses(buffer):
        user = op.result(0).all_used_ops()[0] if op.name() == "builtin.combine" else op
        is_assignment = any(assignments_in(user))
        if (is_assignment and use.index() == 1) or not _would_be_folded(user):
            continue
        paddle.pir.set_insertion_point(op)
        # Paddle's own operators may reuse the memory of what they are given.
        is_ours = is_assignment or user.name().startswith("custom_op.polykern_")
        use.set_source(_unfoldable(buffer, copy=not is_ours))


def _unfoldable(value: Tensor, copy: bool) -> Tensor:
    _adapter.load()
    description = passing_on(Traced(value.shape, _private.dtype_name(value)), copy)
    inputs = [value, _private.unfolded_zero()]
    result = _private.run_custom_op(f"polykern_0_{1 + copy}", inputs, None, description, "")[-1]
    result.stop_gradient = True
    return result
