"""Moves NumPy data in and out of each library, and takes gradients there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from polykern import _native
from polykern._operator import Array, Tensor


class Driver(ABC):
    name: str
    has_autograd = True

    def __init__(self, device: str = "cpu") -> None:
        self.library: Any = import_module(self.name)
        self.device = device

    def devices(self) -> list[str]:
        """Where both the library and this build of polykern can run."""
        return ["cpu", "cuda"] if _native.info().gpus and self.has_gpu() else ["cpu"]

    def has_gpu(self) -> bool:
        return bool(self.library.cuda.is_available())

    def dtypes(self) -> list[str]:
        return ["float32", "float16", "bfloat16"] + ["float64"] * (self.device == "cpu")

    @abstractmethod
    def tensor(self, array: Array, dtype: str, needs_grad: bool = False) -> Tensor: ...

    @abstractmethod
    def array(self, tensor: Tensor) -> Array:
        """As float64."""

    def grads(
        self, outputs: Sequence[Tensor], output_grads: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        self.library.autograd.backward(outputs, output_grads)
        return [tensor.grad for tensor in inputs]


class TorchDriver(Driver):
    name = "torch"

    def tensor(self, array: Array, dtype: str, needs_grad: bool = False) -> Tensor:
        tensor = self.library.tensor(array, dtype=getattr(self.library, dtype), device=self.device)
        return tensor.requires_grad_(needs_grad)

    def array(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.detach().cpu().double().numpy())


class PaddleDriver(Driver):
    name = "paddle"

    def has_gpu(self) -> bool:
        return bool(self.library.device.cuda.device_count())

    def tensor(self, array: Array, dtype: str, needs_grad: bool = False) -> Tensor:
        place = "gpu" if self.device == "cuda" else "cpu"
        tensor = self.library.to_tensor(array, place=place).astype(dtype)
        tensor.stop_gradient = not needs_grad
        return tensor

    def array(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.astype("float64").numpy())


class OneFlowDriver(Driver):
    name = "oneflow"

    def tensor(self, array: Array, dtype: str, needs_grad: bool = False) -> Tensor:
        tensor = self.library.tensor(array, device=self.device)
        if dtype in ("float16", "bfloat16"):  # It converts these only to and from float32.
            tensor = tensor.float()
        return tensor.to(getattr(self.library, dtype)).requires_grad_(needs_grad)

    def array(self, tensor: Tensor) -> Array:
        tensor = tensor.detach()
        if tensor.dtype == self.library.bfloat16:
            tensor = tensor.float()
        return np.asarray(tensor.numpy(), np.float64)


class NumpyDriver(Driver):
    name = "numpy"
    has_autograd = False

    def has_gpu(self) -> bool:
        return False

    def dtypes(self) -> list[str]:
        return [dtype for dtype in super().dtypes() if dtype != "bfloat16"]

    def tensor(self, array: Array, dtype: str, needs_grad: bool = False) -> Tensor:
        return self.library.array(array.astype(dtype))

    def array(self, tensor: Tensor) -> Array:
        return np.asarray(tensor, np.float64)


class CupyDriver(NumpyDriver):
    name = "cupy"

    def has_gpu(self) -> bool:
        return Driver.has_gpu(self)

    def devices(self) -> list[str]:
        return ["cuda"] if _native.info().gpus else []

    def array(self, tensor: Tensor) -> Array:
        return super().array(tensor.get())


DRIVERS: dict[str, type[Driver]] = {
    driver.name: driver
    for driver in (NumpyDriver, CupyDriver, TorchDriver, PaddleDriver, OneFlowDriver)
}
