"""The second moments of a matrix's inputs."""

from __future__ import annotations

import torch

from polykern._operator import Tensor


class Moments:
    """It keeps the inputs while they are smaller than their Gram matrix, as most experts' are."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device, self.count = size, device, 0
        self._waiting: list[Tensor] = []
        self._gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self._waiting.append(rows.to(self.device, copy=True))
        self.count += len(rows)
        if self.count > self.size:
            self._gram = self._sum()

    def take(self) -> Tensor:
        """`XᵀX`, in float32, which it then no longer holds."""
        gram, self._gram = self._sum(), None
        return gram

    def _sum(self) -> Tensor:
        gram = self._gram
        if gram is None:
            gram = torch.zeros(self.size, self.size, dtype=torch.float32, device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            while self._waiting:
                rows = self._waiting.pop().float()
                gram.addmm_(rows.T, rows)
        return gram
