"""The little that the model must spell differently in each framework."""

from __future__ import annotations

from collections.abc import Callable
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

    def has_gpu(self) -> bool:
        return bool(self.library.cuda.is_available())

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.library.tensor(array.copy(), device=self.device)

    def parameter(self, array: NDArray[Any]) -> Tensor:
        return self.library.nn.Parameter(self.tensor(array))

    def adam(self, parameters: list[Tensor], rate: float) -> Callable[[], None]:
        """Returns a function that takes a step and clears the gradients."""
        optimiser = self.library.optim.Adam(parameters, lr=rate, betas=(0.9, 0.99))

        def update() -> None:
            optimiser.step()
            optimiser.zero_grad()

        return update


class Paddle(Framework):
    def __init__(self) -> None:
        super().__init__("paddle")

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return self.library.to_tensor(array, place="gpu" if self.device == "cuda" else "cpu")

    def adam(self, parameters: list[Tensor], rate: float) -> Callable[[], None]:
        optimiser = self.library.optimizer.Adam(rate, beta2=0.99, parameters=parameters)

        def update() -> None:
            optimiser.step()
            optimiser.clear_grad()

        return update


FRAMEWORKS: dict[str, Callable[[], Framework]] = {
    "torch": lambda: Framework("torch"),
    "paddle": Paddle,
    "oneflow": lambda: Framework("oneflow"),
}
