from __future__ import annotations

from polykern._arguments import check_scalars
from polykern._dispatch import call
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
    outputs = call(moe.GATE_DISPATCH, (x, gate_logits, corr_bias), (k, capacity, use_pad))
    y, weights, _, _, experts, rows_by_choice, choice_ends = outputs
    return y, weights, rows_by_choice, choice_ends, experts


def moe_combine(
    x: Tensor, combine_weights: Tensor, scatter_index: Tensor, name: str | None = None
) -> Tensor:
    """`scatter_index` is `[S,k]`: the transpose of what `moe_gate_dispatch` returns."""
    return call(moe.COMBINE_NONZERO, (x, combine_weights, scatter_index))[0]
