from __future__ import annotations

from polykern._arguments import check_scalars, check_size
from polykern._dispatch import find_shim
from polykern._operator import Tensor, Tensors
from polykern.ops import moe


def moe_gate_dispatch(
    x: Tensor,
    gate_logits: Tensor,
    corr_bias: Tensor | None,
    k: int,
    capacity: int,
    use_pad: bool,
    name: str | None = None,
) -> Tensors:
    """Returns `(y, combine_weights, scatter_index, expert_offset, expert_id)`.

    As in Paddle, `scatter_index` is `[k,S]` with 0 for a dropped choice, and only choices with a
    weight above 0 pass gradients.
    """
    check_scalars("moe_gate_dispatch", use_pad=use_pad)
    outputs = moe.GATE_DISPATCH.call(
        x=x,
        gates=gate_logits,
        bias=corr_bias,
        k=k,
        capacity=capacity,
        padded=use_pad,
    )
    y, weights, _, _, experts, rows_by_choice, choice_ends = outputs
    return y, weights, rows_by_choice, choice_ends, experts


def moe_gate_dispatch_permute(
    x: Tensor,
    gate_logits: Tensor,
    corr_bias: Tensor | None,
    k: int,
    capacity: int,
    world_size: int,
    name: str | None = None,
) -> Tensors:
    """`moe_gate_dispatch` with padding, and y as `[E/world_size,world_size*capacity,D]`.

    `y[i]` holds the rows of every rank's i-th expert. As in Paddle, `scatter_index` still counts
    rows in the order of the experts.
    """
    function = "moe_gate_dispatch_permute"
    check_size(function, "world_size", world_size, 1, 2**31 - 1)
    check_size(function, "capacity", capacity, 0, 2**31 - 1)
    y, *routing = moe_gate_dispatch(x, gate_logits, corr_bias, k, capacity, True)
    experts, shim = gate_logits.shape[1], find_shim(function, "x", y)
    if experts % world_size:
        raise ValueError(f"{function}: world_size must divide E = {experts}, got {world_size}")
    by_rank = y.reshape([world_size, experts // world_size, capacity, y.shape[1]])
    return shim.flatten(by_rank.swapaxes(0, 1), 1, 2), *routing


def moe_combine(
    x: Tensor, combine_weights: Tensor, scatter_index: Tensor, name: str | None = None
) -> Tensor:
    """`scatter_index` is `[S,k]`: the transpose of what `moe_gate_dispatch` returns."""
    return moe.COMBINE_NONZERO.call(y=x, weights=combine_weights, rows=scatter_index)[0]
