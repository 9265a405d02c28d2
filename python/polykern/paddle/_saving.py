"""Keeps writes in place alive in a saved model.

Saving drops all that the outputs don't need. A predictor then computes once, as it loads, all that
rests on parameters and constants alone, even if those are written to.
"""

from __future__ import annotations

from typing import Any

import paddle

from polykern._operator import Tensor
from polykern.paddle import _nodes
from polykern.paddle._writes import assignments_in

_NEVER_FOLDED = ("pd_op.data", "pd_op.assign_value")


def results_of_writes(program: Any) -> list[Tensor]:
    return [x for op in program.global_block().ops if any(assignments_in(op)) for x in op.results()]


def protect_from_folding(program: Any) -> None:
    for assignment in [x for op in program.global_block().ops for x in assignments_in(op)]:
        target = assignment.operand_source(1)
        if _would_be_folded(target.get_defining_op()):
            with paddle.static.program_guard(program):
                (_protect_buffer if target.persistable else _protect_temporary)(target)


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


def _protect_temporary(target: Tensor) -> None:
    """Each run must write to a fresh one."""
    uses = _nodes.uses(target)
    paddle.pir.set_insertion_point_after(target.get_defining_op())
    fresh = _nodes.opaque(target, copy=True)
    for _, operand in uses:
        operand.set_source(fresh)


def _protect_buffer(buffer: Tensor) -> None:
    """Each run must read it anew."""
    for user, operand in _nodes.uses(buffer):
        is_assignment = any(assignments_in(user))
        if (is_assignment and operand.index() == 1) or not _would_be_folded(user):
            continue
        # Paddle's own operators may reuse the memory of what they are given.
        copy = not (is_assignment or _nodes.is_ours(user))
        with _nodes.inserting_before(operand.owner()):
            operand.set_source(_nodes.opaque(buffer, copy))
