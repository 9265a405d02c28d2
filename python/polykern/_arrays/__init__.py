"""The shim for arrays without autograd, which NumPy and CuPy share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim


class ArrayShim(Shim):
    def __init__(self, library: ModuleType, kind: str) -> None:
        self.library = library
        self.kind = kind
        self.tensor_types = (library.ndarray,)

    def call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        self.check_types(op, inputs)
        return self.launch(op, inputs, attrs)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype.name)

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return self.library.empty(shape, dtype)

    def laid_out_like(self, tensor: Tensor) -> Tensor:
        return self.library.empty_like(tensor, self.dtype(tensor))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        shape = tensor.shape
        merged = math.prod(shape[first : last + 1])
        return tensor.reshape((*shape[:first], merged, *shape[last + 1 :]))

    def transposed(self, tensor: Tensor) -> Tensor:
        return tensor.swapaxes(1, 2)

    def zeros(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return self.from_host(np.zeros(shape, np.int8), beside).astype(dtype)

    def arange(self, count: Any, beside: Tensor) -> Tensor:
        return self.from_host(np.arange(count), beside)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor

    def softplus(self, tensor: Tensor) -> Tensor:
        return self.library.logaddexp(tensor, 0)

    def random_seed(self, beside: Tensor) -> Tensor:
        return self.library.random.randint(2**31 - 1, size=1, dtype="int64")
