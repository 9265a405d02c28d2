from __future__ import annotations

import cupy

from polykern._arrays import ArrayShim
from polykern._operator import Array, Attrs, Operator, Tensor, Tensors


class CupyShim(ArrayShim):
    def launch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        with inputs[op.lead].device:
            return super().launch(op, inputs, attrs)

    def to_host(self, tensor: Tensor) -> Array:
        array: Array = tensor.get()
        return array

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        with beside.device:
            return cupy.asarray(array)

    def export(self, tensor: Tensor) -> object:
        # We run on CuPy's own stream, so there is nothing to wait for.
        return tensor.__dlpack__(stream=-1)

    def stream(self, tensor: Tensor) -> int:
        return int(cupy.cuda.get_current_stream().ptr)


shim = CupyShim(cupy, "a CuPy array")
