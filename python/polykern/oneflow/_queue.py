"""Hands calls to OneFlow as its own operators: into a graph, or onto an eager stream."""

from __future__ import annotations

from functools import lru_cache

import oneflow as flow

from polykern._description import Traced, TracedCall
from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import compact
from polykern.oneflow import _adapter, _graph
from polykern.oneflow._global import BROADCAST, Sharing

# An expression keeps what OneFlow has inferred for it.
_expression = lru_cache(maxsize=1024)(_adapter.expression)


def enqueue(
    shim: Shim, sharing: Sharing | None, op: Operator, inputs: Tensors, attrs: Attrs
) -> Tensors:
    if sharing:
        inputs = sharing.distribute(op, inputs)
    traced = [None if x is None else Traced(x.shape, shim.dtype(x)) for x in inputs]
    call = TracedCall(op, traced, op.settle(shim, attrs))
    given, made = compact(call.inputs), compact(call.outputs)
    written = [i for i in op.written if inputs[i] is not None]

    expression = _expression(
        call.describe(given, made, shapes=False),
        inputs=len(given),
        outputs=len(made),
        written=tuple(given.index(traced[i]) for i in written),
        splits=_splits(sharing, call) if sharing else (),
        gpu=_gpu_index(inputs[op.lead]),
    )
    if shim.is_traced():
        _graph.prepare(op, [op.inputs[i].name for i in written])
    results = iter(_adapter.dispatch(expression, compact(inputs), len(made)))
    return tuple(x and next(results) for x in call.outputs)


def _splits(sharing: Sharing, call: TracedCall) -> tuple[int, ...]:
    inputs = zip(call.op.inputs, call.inputs, strict=True)
    outputs = zip(call.op.outputs, call.outputs, strict=True)
    axes = [sharing.axes(spec.name, len(x.shape)) for spec, x in inputs if x]
    axes += [sharing.axes(spec.name, len(x.shape), True) for spec, x in outputs if x]
    runs = sorted(set(zip(*axes, strict=True)))
    return tuple(axis for run in runs if set(run) != {BROADCAST} for axis in run)


def _gpu_index(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        return -1
    return int(flow.cuda.current_device() if tensor.is_global else tensor.device.index)
