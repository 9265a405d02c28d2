"""Adds the adapter's operators to a static graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from polykern._description import Traced, numbered, passing_on
from polykern._operator import Tensor
from polykern.paddle import _adapter, _private


def add(
    counts: tuple[int, int], first: list[Tensor], rest: list[Tensor], forward: str, backward: str
) -> list[Tensor]:
    """`counts` are those of the results that carry gradients, and of the others."""
    _adapter.load()
    # Paddle merges nodes that look alike, even with a write to their input between them.
    forward = numbered(forward, sum(len(x.all_used_ops()) for x in (*first, *rest)))
    name = f"polykern_{counts[0]}_{counts[1]}"
    results = _private.run_custom_op(name, first, rest or None, forward, backward)
    for place, result in enumerate(results):
        result.stop_gradient = place >= counts[0]
    return results


def is_ours(op: Any) -> bool:
    return bool(op.name().startswith("custom_op.polykern_"))


def opaque(value: Tensor, copy: bool) -> Tensor:
    """`value`, or a copy, that Paddle neither takes for a constant nor merges with another."""
    description = passing_on(Traced(value.shape, _private.dtype_name(value)), copy)
    return add((0, 1 + copy), [value, _private.unfolded_zero()], [], description, "")[-1]


def uses(value: Tensor) -> list[tuple[Any, Any]]:
    """Each operand that is `value`, after the operation that takes it, alone or in a list."""
    found = {}
    for op in value.all_used_ops():
        users = op.result(0).all_used_ops() if op.name() == "builtin.combine" else [op]
        for operand in op.operands():
            if users and operand.source().is_same(value):
                found[op.id(), operand.index()] = (users[0], operand)
    return list(found.values())


@contextmanager
def inserting_before(op: Any) -> Iterator[None]:
    point = paddle.pir.get_current_insertion_point()
    paddle.pir.set_insertion_point(op)
    try:
        yield
    finally:
        paddle.pir.set_insertion_point(point)
