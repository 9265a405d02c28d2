"""What `nn.Graph` needs beside the operator: its AMP setting, safe writes, and kernels' errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, wraps
from typing import Any

import oneflow as flow
from google.protobuf import text_format
from oneflow import _oneflow_internal as internal
from oneflow.core.common.data_type_pb2 import kBFloat16
from oneflow.core.job.job_conf_pb2 import JobConfigProto
from oneflow.framework.c_api_util import GetCurrentJob
from oneflow.framework.graph_build_util import scope_to_proto

from polykern._operator import Operator
from polykern.oneflow import _adapter

# For each graph that is being built, what errors call the tensors that it writes, in order.
_writes: dict[str, list[str]] = {}


def amp_dtype() -> str | None:
    """What `config.enable_amp` was given for the graph that is being built."""
    settings = text_format.Parse(internal.GetCurrentScope().job_desc_symbol.data, JobConfigProto())
    if not settings.enable_auto_mixed_precision:
        return None
    return "bfloat16" if settings.mixed_precision_data_type == kBFloat16 else "float16"


def prepare(op: Operator, written: Sequence[str]) -> None:
    """Comes before each call that is added to a graph."""
    _watch_graphs()
    if not written:
        return
    names = [f"{op.function}: {name} is written in place" for name in written]
    if scope_to_proto(internal.GetCurrentScope()).attr_name2attr_value["checkpointing"].at_bool:
        raise NotImplementedError(f"{names[0]}, which activation checkpointing would do twice")
    _writes.setdefault(internal.JobBuildAndInferCtx_GetCurrentJobName(), []).extend(names)


@cache
def _watch_graphs() -> None:
    complete, run = internal.CurJobBuildAndInferCtx_Complete, flow.nn.Graph.__call__

    def check_and_complete() -> None:
        if names := _writes.pop(internal.JobBuildAndInferCtx_GetCurrentJobName(), None):
            _check_writes(GetCurrentJob().net.op, iter(names))
        complete()

    @wraps(run)
    def check_and_run(*args: Any, **kwargs: Any) -> Any:
        _adapter.raise_kernel_errors()
        return run(*args, **kwargs)

    internal.CurJobBuildAndInferCtx_Complete = check_and_complete
    flow.nn.Graph.__call__ = check_and_run


def _check_writes(nodes: Sequence[Any], names: Iterator[str]) -> None:
    """OneFlow can order one write to a variable, and puts it after every other use of it."""
    variables = {f"{x.name}/{x.variable_conf.out}" for x in nodes if x.HasField("variable_conf")}
    written: dict[str, str] = {}
    for node in nodes:
        sources = [source for group in node.user_conf.input.values() for source in group.s]
        for source in (*sources, getattr(node.output_conf, "in")):
            if source in written:
                raise NotImplementedError(
                    f"{written[source]}, so nn.Graph must not use it again in the same step, "
                    f"got a later use by {node.name}"
                )
        if node.user_conf.op_type_name != "polykern":
            continue
        for index in node.user_conf.attr["written"].at_list_int32.val:
            name = written[sources[index]] = next(names)
            if sources[index] not in variables:
                raise NotImplementedError(
                    f"{name}, so in nn.Graph it must be a module's buffer, "
                    "got an input of the graph or a result inside it"
                )
