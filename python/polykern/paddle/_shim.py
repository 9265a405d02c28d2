"""Calls operators on Paddle tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from polykern._operator import Array, Attrs, GradientError, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import Tape, as_sequence, replace
from polykern.paddle import _writes
from polykern.paddle._graph import call_in_graph
from polykern.paddle._private import breaking_the_graph, dtype_name, in_graph
from polykern.paddle._saved import Saved

_FLAGS = core.globals()
_DETERMINISM = "FLAGS_cudnn_deterministic"  # Only Paddle's GPU builds have it.


@dataclass
class _Call:
    """Not a tuple, whose tensors PyLayer would take for inputs."""

    function: str
    tape: Tape
    inputs: Tensors
    outputs: Tensors


class _Attach(paddle.autograd.PyLayer):
    """Ties outputs that are already computed to their inputs.

    The operator runs outside `forward`, where Paddle would copy strided inputs first.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *tracked: Tensor) -> Tensors:
        ctx.tape, ctx.function = call.tape, call.function
        ctx.saved = Saved(ctx, call.tape.record(call.inputs, call.outputs))
        return tuple(call.outputs[i] for i in ctx.tape.tracked_outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Tensors:
        if paddle.is_grad_enabled():
            raise GradientError(f"{ctx.function} has no second derivative")
        grads = ctx.tape.backward(shim.call, ctx.saved.tensors(ctx), output_grads)
        return tuple(grads[i] for i in ctx.tape.tracked_inputs)


class PaddleShim(Shim):
    kind = "a Paddle tensor"
    library = paddle
    tensor_types = (paddle.Tensor, paddle.pir.Value)
    calls_rocm_cuda = paddle.is_compiled_with_rocm()

    def call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        self.check_types(op, inputs)
        for spec, tensor in zip(op.inputs, inputs, strict=True):
            if tensor is not None and tensor.is_dist():
                raise NotImplementedError(
                    f"{op.function}: {spec.name} must be a local tensor, got a distributed one"
                )
        amp = core._get_amp_attrs()
        if amp._amp_level != core.AmpLevel.O0:
            inputs = self.autocast(op, inputs, amp._amp_dtype)
        if not paddle.in_dynamic_mode():
            return call_in_graph(self, op, inputs, attrs)

        needs_grad = [tensor is not None and not tensor.stop_gradient for tensor in inputs]
        if not (any(needs_grad) and paddle.is_grad_enabled()):
            return self.launch(op, inputs, attrs)
        tape = Tape(op, attrs, needs_grad)
        outputs = self.launch(op, inputs, attrs)
        attached = _Attach.apply(
            _Call(op.function, tape, inputs, outputs), *(inputs[i] for i in tape.tracked_inputs)
        )
        return replace(outputs, tape.tracked_outputs, as_sequence(attached))

    def dtype(self, tensor: Tensor) -> str:
        return dtype_name(tensor)

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return paddle.empty(list(shape), dtype, device=_place_of(beside))

    def to_host(self, tensor: Tensor) -> Array:
        if not paddle.in_dynamic_mode():
            message = "polykern: this call reads its tensors' values, which a graph doesn't have"
            raise breaking_the_graph(NotImplementedError(message))
        return np.asarray(tensor.numpy())

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        return paddle.to_tensor(array, place=_place_of(beside))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return (tensor if paddle.in_dynamic_mode() else in_graph(tensor)).astype(dtype)

    def zeros(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return paddle.zeros(list(shape), dtype, device=_place_of(beside))

    def arange(self, count: Any, beside: Tensor) -> Tensor:
        return paddle.arange(count, dtype="int64", device=_place_of(beside))

    def assign(self, target: Tensor, new: Tensor) -> None:
        if paddle.in_dynamic_mode():
            paddle.assign(new.detach(), target)
        else:
            _writes.assign(in_graph(target), new.detach())

    def has_views(self) -> bool:
        return bool(paddle.in_dynamic_mode())

    def is_traced(self) -> bool:
        return not paddle.in_dynamic_mode()

    def random_seed(self, beside: Tensor) -> Tensor:
        seed = paddle.randint(0, 2**31 - 1, [1], "int64")
        return seed.to(beside.place) if paddle.in_dynamic_mode() else seed

    def sizes(self, tensor: Tensor) -> list[Any]:
        return [paddle.shape(tensor)[i] if n < 0 else n for i, n in enumerate(tensor.shape)]

    def transposed(self, tensor: Tensor) -> Tensor:
        return tensor.transpose([0, 2, 1])

    def needs_grad(self, tensor: Tensor) -> bool:
        return not getattr(tensor, "stop_gradient", True)

    def wants_determinism(self) -> bool:
        return _DETERMINISM in _FLAGS and bool(_FLAGS[_DETERMINISM])

    def mark_written(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()


def _place_of(tensor: Tensor) -> Any:
    """A graph's values have none."""
    return tensor.place if paddle.in_dynamic_mode() else None


shim = PaddleShim()
