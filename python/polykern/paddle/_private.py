"""The private names of Paddle's that static graphs need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode as is_converting
from paddle.jit.dy2static.convert_operators import convert_load as in_graph
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.jit.sot.utils.exceptions import SotExtraInfo
from paddle.static import pir_io

from polykern._operator import Tensor

__all__ = ["in_graph", "is_converting"]

run_custom_op = paddle._C_ops._run_custom_op
assign_in_place = paddle._C_ops.assign_out_


def redirect_reads(old: Tensor, new: Tensor) -> None:
    _global_inplace_map.add(paddle.static.default_main_program(), old, new)


def keep_when_pruning(values_of: Callable[[Any], list[Tensor]]) -> None:
    prune = pir_io.pir_prune_with_input

    def prune_the_rest(program: Any, feed_vars: list[Tensor], target_vars: list[Tensor]) -> None:
        prune(program, feed_vars, [*target_vars, *values_of(program)])

    pir_io.pir_prune_with_input = prune_the_rest


def breaking_the_graph(error: Exception) -> Exception:
    """Makes the default mode of `to_static` run the call eagerly, if it meets this error."""
    SotExtraInfo(need_breakgraph=True).attach(error)
    return error
