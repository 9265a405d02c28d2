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


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    group: Any = None,
    **options: Any,
) -> Tensor:
    """`polykern.moe_experts` for this rank's tokens, where each rank holds a run of the experts.

    A token travels once to each rank that holds any of its experts, and one row comes back. It
    waits for the device once, to learn how many rows will come.

    Args:
        experts: `[S,k]`, choices among all ranks' experts, numbered in the ranks' order.
        gate_up: This rank's experts, as are `down` and any biases or scales. Ranks may hold
            different numbers of them, but each at least one.
    """
    tensors = {"x": x, "experts": experts, "weights": weights, "gate_up": gate_up, "down": down}
    ranks = Ranks("moe_experts", group, **tensors)
    if x.ndim != 2:
        raise wrong_shape("moe_experts", "x", "[S,D]", x)
    for name in ("experts", "weights"):
        if tensors[name].shape != (len(x), *experts.shape[-1:]) or experts.ndim != 2:
            raise wrong_shape("moe_experts", name, f"[S,k], with S = {len(x)}", tensors[name])
    with torch.no_grad():  # The other arguments are checked before anything is sent.
        pk.moe_experts(x[:0], experts[:0], weights[:0], gate_up, down, **options)

    ends = ranks.gather_numbers(len(gate_up), device=x.device).flatten().cumsum(0)
    holders = torch.bucketize(experts.contiguous(), ends, right=True)
    is_bad = ((experts < -1) | (holders == ranks.size)).any()
    holders = holders.masked_fill((experts < 0) | (holders == ranks.size), -1)
    repeats = (holders[:, :, None] == holders[:, None]).tril(-1).any(2)
    targets = holders.masked_fill(repeats, -1)
    outgoing, rows, offsets = pk.moe_permute(x, targets, ranks.size)
    counts = ranks.gather(torch.cat([offsets.diff(), is_bad[None]])).cpu()
    if counts[:, -1].any():
        raise ValueError(
            f"moe_experts: experts must hold -1 or one of the {int(ends[-1])} experts, "
            f"got another number on rank {int(counts[:, -1].argmax())}"
        )
    sent, received = counts[ranks.rank, :-1].tolist(), counts[:, ranks.rank].tolist()

    order = targets.masked_fill(targets < 0, ranks.size).flatten().argsort(stable=True)
    tokens = order[: sum(sent)] // max(experts.shape[1], 1)
    incoming, chosen, shares = (
        ranks.exchange(part, sent, received)[0]
        for part in (outgoing[: sum(sent)], experts.long()[tokens], weights[tokens])
    )
    own = chosen - (ends[ranks.rank] - len(gate_up))
    own = own.masked_fill((own < 0) | (own >= len(gate_up)), -1)
    results = pk.moe_experts(incoming, own, shares, gate_up, down, **options)
    return pk.moe_combine(ranks.exchange(results, received, sent)[0], None, rows)
