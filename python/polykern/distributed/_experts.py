"""Expert parallelism: each rank holds a run of the experts, and tokens travel to them and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import polykern as pk
from polykern._arguments import check_size, wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks


@dataclass(frozen=True)
class Route:
    """What `moe_combine` needs to send the results back. Its fields are private."""

    _ranks: Ranks
    _sent: list[int]
    _received: list[int]
    _rows_sent: Tensor
    _rows_received: Tensor
    _receipt: Tensor


class DispatchResult(NamedTuple):
    y: Tensor
    offsets: Tensor
    route: Route


def moe_dispatch(
    x: Tensor, experts: Tensor, num_experts: int, *, group: Any = None
) -> DispatchResult:
    """Sends each token to the ranks that hold its experts, and drops none.

    Ranks hold the experts in order, and the first ones hold one more if they don't divide evenly.
    It waits for the device once, to learn how many rows will come.

    Args:
        x: `[S,D]`, this rank's tokens.
        experts: `[S,k]`, their choices among all the experts. -1 means none.
        num_experts: Over all ranks.

    Returns:
        `y`, the rows for this rank's experts, sorted by expert, then by rank, then by token.
        `offsets`, their running count. `route`, for `moe_combine`.
    """
    ranks = Ranks("moe_dispatch", group, x=x, experts=experts)
    check_size("moe_dispatch", "num_experts", num_experts, ranks.size, 1024)
    held = ranks.shares(num_experts)
    outgoing, rows_sent, offsets = pk.moe_permute(x, experts, num_experts)
    counts = ranks.gather(offsets.diff())
    by_holder = counts.cpu().split(held, 1)
    sent = [int(part[ranks.rank].sum()) for part in by_holder]
    received = by_holder[ranks.rank].sum(1).tolist()
    incoming, receipt = ranks.exchange(outgoing[: sum(sent)], sent, received)

    own = held[ranks.rank]
    chosen = torch.arange(own, device=x.device).repeat(ranks.size)
    repeats = counts.split(held, 1)[ranks.rank].flatten()
    chosen = chosen.repeat_interleave(repeats, output_size=sum(received))
    y, rows_received, offsets = pk.moe_permute(incoming, chosen[:, None], own)
    return DispatchResult(
        y, offsets, Route(ranks, sent, received, rows_sent, rows_received, receipt)
    )


def moe_combine(y: Tensor, weights: Tensor | None, route: Route) -> Tensor:
    """Sends the experts' results back, and returns `[S,D]`: each token's weighted sum of them.

    Args:
        y: A row for each that `moe_dispatch` returned, in the same order.
        weights: `[S,k]`, or None for ones.
    """
    if not isinstance(route, Route):
        raise TypeError(f"moe_combine: route must be what moe_dispatch returned, got {route!r}")
    ranks, rows = Ranks("moe_combine", route._ranks.group, y=y), sum(route._received)
    if y.ndim != 2 or len(y) != rows:
        raise wrong_shape("moe_combine", "y", f"[{rows},D], as moe_dispatch returned", y)
    # A rank whose experts got nothing has no gradient of its own, but the others wait for it.
    receipt = route._receipt
    if not receipt.requires_grad:
        receipt = receipt.detach().requires_grad_()
    outgoing = pk.moe_combine(y, None, route._rows_received)
    incoming, _ = ranks.exchange(outgoing, route._received, route._sent, after=receipt)
    return pk.moe_combine(incoming, weights, route._rows_sent)
