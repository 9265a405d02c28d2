"""Calls operators on OneFlow tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import oneflow as flow
from oneflow._oneflow_internal import eager, lazy_mode
from oneflow._oneflow_internal.autograd import AutogradFunctionBase

from polykern import _kernel_choice, _native
from polykern._adapters import BuildError
from polykern._operator import Array, Attrs, GradientError, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import Tape, as_sequence, replace
from polykern.oneflow import _adapter, _graph
from polykern.oneflow._global import Sharing
from polykern.oneflow._queue import enqueue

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
        self.check_types(op, inputs)
        lead = inputs[op.lead]
        if self.is_traced() and (half := _graph.amp_dtype()):
            return self._call_under_amp(op, inputs, attrs, half)
        if flow.is_autocast_enabled():
            dtype = flow.get_autocast_gpu_dtype() if lead.is_cuda else flow.get_autocast_cpu_dtype()
            inputs = self.autocast(op, inputs, _dtype_name(dtype))
        return self._call(op, inputs, attrs)

    def _call_under_amp(self, op: Operator, inputs: Tensors, attrs: Attrs, half: str) -> Tensors:
        """A graph's AMP adds its casts after tracing, so what is traced must stay float32."""
        outputs = self._call(op, self.autocast(op, inputs, half), attrs)
        if any(x is not None and self.dtype(x) == half for x in inputs):
            return outputs
        return tuple(x.float() if x is not None and self.dtype(x) == half else x for x in outputs)

    def _call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        is_global = any(tensor is not None and tensor.is_global for tensor in inputs)
        sharing = Sharing(op, inputs, attrs) if is_global else None
        launch: Launch = partial(sharing.launch, self) if sharing else self.launch
        if self.is_traced():
            launch = partial(enqueue, self, sharing)
        needs_grad = [tensor is not None and tensor.requires_grad for tensor in inputs]
        if any(needs_grad) and flow.is_grad_enabled():
            return _differentiate(Tape(op, attrs, needs_grad), launch, op, inputs, attrs)
        return launch(op, inputs, attrs)

    def launch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        if _is_on_gpu(inputs[op.lead]) and _can_enqueue(op, inputs):
            _adapter.raise_kernel_errors()
            return enqueue(self, None, op, inputs, attrs)
        # Exporting a tensor waits for those who write it, but not for those who still read it.
        if op.written:
            eager.Sync()
        return super().launch(op, inputs, attrs)

    def is_traced(self) -> bool:
        return bool(lazy_mode.is_enabled())

    def assign(self, target: Tensor, new: Tensor) -> None:
        if self.is_traced():
            raise NotImplementedError(
                "polykern: this call updates a cache in a way that nn.Graph can't order. "
                "Call the module eagerly."
            )
        super().assign(target, new)

    def dtype(self, tensor: Tensor) -> str:
        return _dtype_name(tensor.dtype)

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return flow.empty(tuple(shape), dtype=getattr(flow, dtype), **_place_of(beside))

    def zeros(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return flow.zeros(tuple(shape), dtype=getattr(flow, dtype), **_place_of(beside))

    def arange(self, count: Any, beside: Tensor) -> Tensor:
        return flow.arange(count, dtype=flow.int64, **_place_of(beside))

    def to_host(self, tensor: Tensor) -> Array:
        if self.is_traced():
            raise NotImplementedError(
                "polykern: this call reads its tensors' values, which nn.Graph doesn't have"
            )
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
        if tensor.is_cuda:  # Only the adapter sees OneFlow's stream, so it is drained.
            flow.cuda.synchronize(tensor.device)
        return capsule


def _is_on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda)


def _can_enqueue(op: Operator, inputs: Tensors) -> bool:
    """The adapter can't name a kernel, and OneFlow would hand it a copy of a view to write to."""
    views = [i for i in op.written if inputs[i] is not None and not inputs[i].is_contiguous()]
    return not views and _kernel_choice.current.get() is None and _has_adapter()


@cache
def _has_adapter() -> bool:
    try:
        _adapter.load()
    except BuildError as error:
        warnings.warn(f"Each call will wait for the GPU. {error}", stacklevel=2)
        return False
    return True


def _place_of(beside: Tensor) -> dict[str, Any]:
    """Beside a global tensor, every rank gets the whole."""
    if beside.is_global:
        return {"placement": beside.placement, "sbp": [flow.sbp.broadcast] * len(beside.sbp)}
    return {"device": beside.device}


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("oneflow.")


shim = OneFlowShim()
