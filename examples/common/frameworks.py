"""The little that the models must spell differently in each framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

Tensor = Any


class Framework:
    """torch, and OneFlow, which follows its API."""

    def __init__(self, name: str) -> None:
        self.library: Any = import_module(name)
        self.functional = self.library.nn.functional
        self.device = "cpu"
        self.name = name

    def has_gpu(self) -> bool:
        return bool(self.library.cuda.is_available())

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.library.tensor(array.copy(), device=self.device)

    def parameter(self, array: NDArray[Any]) -> Tensor:
        return self.library.nn.Parameter(self.tensor(array))

    def place(self, module: Any) -> Any:
        return module.to(self.device)

    def adam(self, parameters: Iterable[Tensor], rate: float) -> Any:
        return self.library.optim.Adam(parameters, lr=rate, betas=(0.9, 0.99))

    def update(self, optimiser: Any) -> None:
        optimiser.step()
        optimiser.zero_grad()


class Paddle(Framework):
    def __init__(self) -> None:
        super().__init__("paddle")

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.library.to_tensor(array, place="gpu" if self.device == "cuda" else "cpu")

    def place(self, module: Any) -> Any:
        return module.to("gpu" if self.device == "cuda" else "cpu")

    def adam(self, parameters: Iterable[Tensor], rate: float) -> Any:
        return self.library.optimizer.Adam(rate, beta2=0.99, parameters=list(parameters))

    def update(self, optimiser: Any) -> None:
        optimiser.step()
        optimiser.clear_grad()


FRAMEWORKS: dict[str, Callable[[], Framework]] = {
    "torch": lambda: Framework("torch"),
    "paddle": Paddle,
    "oneflow": lambda: Framework("oneflow"),
}
