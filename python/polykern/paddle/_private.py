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


def before_pruning(values_of: Callable[[Any], list[Tensor]]) -> None:
    """`values_of` is given each program that is saved, and returns more values to keep."""
    prune = pir_io.pir_prune_with_input

    def prune_the_rest(program: Any, feed_vars: list[Tensor], target_vars: list[Tensor]) -> None:
        prune(program, feed_vars, [*target_vars, *values_of(program)])

    pir_io.pir_prune_with_input = prune_the_rest


def never_translate(*file_prefixes: str) -> None:
    """Makes the default mode of `to_static` run these files as they are, outside its graphs too."""
    paddle.framework.core.eval_frame_skip_file_prefix(file_prefixes)


def breaking_the_graph(error: Exception) -> Exception:
    """Makes the default mode of `to_static` run the call eagerly, if it meets this error."""
    SotExtraInfo(need_breakgraph=True).attach(error)
    return error
