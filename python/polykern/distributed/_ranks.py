"""A process group, and its collectives with gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from polykern._arguments import type_name
from polykern._operator import Tensor


class Ranks:
    """Gradients are those of the sum of all ranks' losses."""

    def __init__(self, function: str, group: Any, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if not torch.is_tensor(tensor):
                raise TypeError(
                    f"{function}: {name} must be a torch tensor, got {type_name(tensor)}"
                )
        if not dist.is_initialized():
            raise RuntimeError(f"{function}: call torch.distributed.init_process_group first")
        self.group = group
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"{function}: group must include this rank, {dist.get_rank()}")

    def shares(self, count: int) -> list[int]:
        """As even as can be, with the larger ones first."""
        return [count // self.size + (rank < count % self.size) for rank in range(self.size)]

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""
        return _Gather.apply(x, self)

    def gather_numbers(self, *numbers: int, device: Any) -> Tensor:
        """`[ranks,len(numbers)]`, without a wait for the device."""
        own = [torch.full((), number, dtype=torch.int64, device=device) for number in numbers]
        return self.gather(torch.stack(own))

    def sum(self, x: Tensor) -> Tensor:
        return _Sum.apply(x, self)

    def exchange(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int], after: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """Sends runs of x's rows to the ranks in turn. Returns those that came, and a receipt.

        An exchange made `after` a receipt keeps both in the graph, though no data joins them.
        """
        rows, receipt = _Exchange.apply(x, after, list(sent), list(received), self)
        return rows, receipt


def _summed(x: Tensor, ranks: Ranks) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks.group)
    return total


def _exchanged(x: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    rows = x.new_empty((sum(received), *x.shape[1:]))
    dist.all_to_all_single(rows, x.contiguous(), received, sent, group=ranks.group)
    return rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        stacked = x.new_empty((ranks.size, *x.shape))
        dist.all_gather(list(stacked), x.contiguous(), group=ranks.group)
        return stacked

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ones = [1] * ctx.ranks.size
        return _exchanged(grad, ones, ones, ctx.ranks).sum(0), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return _summed(x, ranks)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.ranks), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, after: Tensor, sent: list[int], received: list[int], ranks: Ranks
    ) -> tuple[Tensor, Tensor]:
        ctx.way_back = received, sent, ranks
        return _exchanged(x, sent, received, ranks), torch.empty(0, device=x.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_receipt: Tensor) -> tuple[Tensor, ...]:
        grad_after = grad_receipt if ctx.needs_input_grad[1] else None
        return _exchanged(grad, *ctx.way_back), grad_after, None, None, None
