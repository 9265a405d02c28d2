"""Calls operators on torch tensors.

Ordinary eager calls go straight to the core, which saves the dispatcher's few microseconds.
Whatever may want to watch a call (torch.compile, modes, subclasses, the profiler) gets it through
`torch.ops.polykern`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from polykern._operator import Array, Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern.torch._autograd import differentiate
from polykern.torch._private import (
    count_dispatch_modes,
    is_any_autocast_enabled,
    is_in_forward_mode,
    is_in_function_mode,
    is_jit_tracing,
    is_profiling,
    is_under_torch_func,
)

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class TorchShim(Shim):
    kind = "a torch tensor"
    library = torch
    tensor_types = (torch.Tensor,)

    def call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        if (
            is_dynamo_compiling()
            or count_dispatch_modes()
            or is_in_function_mode()
            or is_under_torch_func()
            or is_jit_tracing()
            or is_profiling()
            or is_in_forward_mode()
        ):
            return self._dispatch(op, inputs, attrs)

        needs_grad = False
        for tensor in inputs:
            if tensor is not None:
                # DLPack would drop the sign of a lazily negated view.
                if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
                    return self._dispatch(op, inputs, attrs)
                if tensor.requires_grad:
                    needs_grad = True
        if inputs[op.lead].is_meta:
            return self._dispatch(op, inputs, attrs)

        if is_any_autocast_enabled():
            inputs = self.follow_autocast(op, inputs)
        if needs_grad and torch.is_grad_enabled():
            return differentiate(op, inputs, attrs, self.launch, self.call)
        return self.launch(op, inputs, attrs)

    def _dispatch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        self.check_types(op, inputs)
        # Cast here as well as in the dispatcher, so that a compiled graph holds the policy it saw.
        inputs = self.follow_autocast(op, inputs)
        if op.overrides:
            attrs = op.settle(self, attrs)
        outputs = getattr(torch.ops.polykern, op.name).default(*in_schema_order(op, inputs, attrs))
        return from_torch(op, outputs)

    def follow_autocast(self, op: Operator, inputs: Tensors) -> Tensors:
        device = inputs[op.lead].device.type
        if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
            return inputs
        return self.autocast(op, inputs, _DTYPE_NAMES[torch.get_autocast_dtype(device)])

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)

    def laid_out_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return beside.new_empty(shape, dtype=_DTYPES[dtype])

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.detach().cpu().numpy())

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        return torch.tensor(array, device=beside.device)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(_DTYPES[dtype])

    def random_seed(self, beside: Tensor) -> Tensor:
        return torch.randint(2**62, (1,), device=beside.device)

    def is_traced(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def wants_determinism(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())

    def mark_written(self, tensor: Tensor) -> None:
        torch.autograd.graph.increment_version(tensor)


def in_schema_order(op: Operator, inputs: Sequence[Any], attrs: Sequence[Any]) -> list[Any]:
    values = (*inputs, *attrs)
    return [values[place] for place in op.schema_order]


def from_torch(op: Operator, outputs: Tensor) -> Tensors:
    """torch's operators return None, a tensor or a tuple, where ours always return a tuple."""
    return tuple(outputs) if len(op.outputs) > 1 else (outputs,) * len(op.outputs)


def to_torch(outputs: Tensors) -> Tensor:
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


shim = TorchShim()
