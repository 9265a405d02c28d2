from __future__ import annotations

import numpy as np

from polykern import _native
from polykern._arrays import ArrayShim
from polykern._operator import Array, Attrs, Operator, Tensor, Tensors

# Older versions refuse to export read-only arrays.
_EXPORTS_READ_ONLY = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def _is_plain(array: Tensor) -> bool:
    return bool(array.flags.aligned and array.dtype.isnative)


class NumpyShim(ArrayShim):
    def launch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        for index in op.written:
            array = inputs[index]
            if array is not None and not (array.flags.writeable and _is_plain(array)):
                raise ValueError(
                    f"{op.function}: {op.inputs[index].name} is written in place, so it must be "
                    "writeable, aligned and in native byte order, got an array that is not"
                )
        return super().launch(op, inputs, attrs)

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def from_host(self, array: Array, beside: Tensor) -> Tensor:
        return array

    def export(self, tensor: Tensor) -> object:
        if tensor.dtype.name == "bfloat16":  # From ml_dtypes, which DLPack knows nothing of.
            capsule = self.export(tensor.view(np.uint16))
            _native.mark_bfloat16(capsule)
            return capsule
        if not _is_plain(tensor) or not (tensor.flags.writeable or _EXPORTS_READ_ONLY):
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
        return tensor.__dlpack__(max_version=(1, 0)) if _EXPORTS_READ_ONLY else tensor.__dlpack__()


shim = NumpyShim(np, "a NumPy array")
