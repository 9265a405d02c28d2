"""The private names of Paddle's that static graphs need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.convert_operators import convert_load as in_graph
from paddle.jit.sot.utils.exceptions import SotExtraInfo
from paddle.static import pir_io

from polykern._operator import Tensor

__all__ = ["in_graph"]

VIEW_OPERATORS = paddle.base.framework.stride_ops
assign_in_place = paddle._C_ops.assign_out_


def run_custom_op(name: str, *arguments: Any) -> list[Tensor]:
    # The list that this returns may hold a dangling value, if an old one had the same address.
    paddle._C_ops._run_custom_op(name, *arguments)
    return list(paddle.pir.get_current_insertion_point().prev().results())


def unfolded_zero() -> Tensor:
    """By `assign_value`, which the public functions only use in place."""
    return paddle._C_ops.assign_value([1], paddle.int32, [0], paddle.CPUPlace())


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def when_saving(keep: Callable[[Any], list[Tensor]], change: Callable[[Any], None]) -> None:
    """Both are given each program that is saved. `keep` returns values that pruning must spare."""
    prune, optimise = pir_io.pir_prune_with_input, pir_io._inference_optimize

    def prune_the_rest(program: Any, feed_vars: list[Tensor], target_vars: list[Tensor]) -> None:
        prune(program, feed_vars, [*target_vars, *keep(program)])

    def change_and_optimise(program: Any, **options: Any) -> None:
        change(program)
        optimise(program, **options)

    pir_io.pir_prune_with_input, pir_io._inference_optimize = prune_the_rest, change_and_optimise


def never_translate(*file_prefixes: str) -> None:
    """Makes the default mode of `to_static` run these files as they are, outside its graphs too."""
    paddle.framework.core.eval_frame_skip_file_prefix(file_prefixes)


def breaking_the_graph(error: Exception) -> Exception:
    """Makes the default mode of `to_static` run the call eagerly, if it meets this error."""
    SotExtraInfo(need_breakgraph=True).attach(error)
    return error
