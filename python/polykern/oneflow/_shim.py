"""Calls operators on OneFlow tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import oneflow as flow
from oneflow._oneflow_internal import eager, lazy_mode
from oneflow._oneflow_internal.autograd import AutogradFunctionBase

from polykern import _native
from polykern._operator import Array, Attrs, GradientError, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import Tape, as_sequence, replace
from polykern.oneflow._global import GlobalLaunch

Launch = Callable[[Operator, Tensors, Attrs], Tensors]


def _differentiate(
    tape: Tape, launch: Launch, op: Operator, inputs: Tensors, attrs: Attrs
) -> Tensors:
    with flow.no_grad():
        outputs = launch(op, inputs, attrs)
    # Held here and detached, since OneFlow's context takes only tensors that it tracks.
    saved = [tensor.detach() for tensor in tape.record(inputs, outputs)]
    pending = [outputs[i] for i in tape.tracked_outputs]

    def forward(ctx: Any, *tracked: Tensor) -> Tensors:
        attached = tuple(pending)
        pending.clear()  # Or the graph would hold its own outputs.
        return attached

    def backward(ctx: Any, *output_grads: Tensor) -> Tensors:
        if flow.is_grad_enabled():
            raise GradientError(f"{op.function} has no second derivative")
        grads = tape.backward(launch, saved, output_grads)
        return tuple(grads[i] for i in tape.tracked_inputs)

    tracked = [inputs[i] for i in tape.tracked_inputs]
    attached = AutogradFunctionBase.apply(f"polykern_{op.name}", forward, backward, *tracked)
    return replace(outputs, tape.tracked_outputs, as_sequence(attached))


class OneFlowShim(Shim):
    kind = "a OneFlow tensor"
    library = flow
    tensor_types = (flow.Tensor,)

    def call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        if lazy_mode.is_enabled():
            raise NotImplementedError(
                f"{op.function}: polykern can't run inside oneflow.nn.Graph yet, because lazy "
                "tensors can't be exported. Call the module eagerly."
            )
        self.check_types(op, inputs)
        lead = inputs[op.lead]
        if flow.is_autocast_enabled():
            half = flow.get_autocast_gpu_dtype() if lead.is_cuda else flow.get_autocast_cpu_dtype()
            inputs = self.autocast(op, inputs, _dtype_name(half))

        launch: Launch = self.launch
        if any(tensor is not None and tensor.is_global for tensor in inputs):
            launch = GlobalLaunch(self, op, inputs, attrs)
        needs_grad = [tensor is not None and tensor.requires_grad for tensor in inputs]
        if any(needs_grad) and flow.is_grad_enabled():
            return _differentiate(Tape(op, attrs, needs_grad), launch, op, inputs, attrs)
        return launch(op, inputs, attrs)

    def launch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        # Exporting a tensor waits for those who write it, but not for those who still read it.
        if op.written:
            eager.Sync()
        return super().launch(op, inputs, attrs)

    def dtype(self, tensor: Tensor) -> str:
        return _dtype_name(tensor.dtype)

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return flow.empty(tuple(shape), dtype=getattr(flow, dtype), **_place_of(beside))

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.detach().numpy())

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        return flow.tensor(array, **_place_of(beside))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(flow, dtype))

    def random_seed(self, beside: Tensor) -> Tensor:
        return flow.randint(0, 2**31 - 1, (1,), **_place_of(beside))

    def export(self, tensor: Tensor) -> object:
        if tensor.dtype == flow.bool:  # OneFlow's DLPack lacks it.
            as_bytes = self.export(tensor.to(flow.uint8))
            _native.mark_bool(as_bytes)
            return as_bytes
        capsule = flow.to_dlpack(tensor)
        if tensor.is_cuda:  # OneFlow's stream is hidden, so it is drained instead.
            flow.cuda.synchronize(tensor.device)
        return capsule


def _place_of(beside: Tensor) -> dict[str, Any]:
    """Beside a global tensor, every rank gets the whole."""
    if beside.is_global:
        return {"placement": beside.placement, "sbp": [flow.sbp.broadcast] * len(beside.sbp)}
    return {"device": beside.device}


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("oneflow.")


shim = OneFlowShim()
