"""Products with a stack of matrices, one for each expert."""

from __future__ import annotations

from polykern._arguments import number_of
from polykern._autocast import declare_autocast
from polykern._dispatch import shim_for
from polykern._operator import Operator, Tensor
from polykern.ops.glu import ACTIVATIONS


def grouped_matmul(
    x: Tensor, weights: Tensor, offsets: Tensor, *, scale: Tensor | None = None
) -> Tensor:
    """Returns `[R,N]`: rows `offsets[e]:offsets[e+1]` of x times the transpose of `weights[e]`.

    Args:
        x: `[R,K]`, sorted by expert.
        weights: `[E,N,K]` in x's dtype, with any strides. E is at most 1024.
        offsets: `[E+1]`, starting at 0. Rows after the last offset are zero in the result.
        scale: With it, `weights` and `scale` are stacks of `quantize_weight`'s results.
    """
    return GROUPED.call(
        x=x,
        weights=weights,
        offsets=offsets,
        scale=scale,
        weights_need_grad=shim_for(GROUPED, x).needs_grad(weights),
    )[0]


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    limit: float | None = None,
) -> Tensor:
    """Returns `[S,D]`: each token's weighted sum of the gated MLPs that it chose.

    An expert's hidden values are `activation(alpha * gate) / alpha * (up + up_offset)`.

    Args:
        x: `[S,D]`.
        experts: `[S,k]`, each token's choices. -1 means none.
        weights: `[S,k]`, of any floating dtype.
        gate_up: `[E,2F,D]` in x's dtype, with the gates first. E is at most 1024.
        down: `[E,D,F]`. Both stacks may have any strides, so they may be transposed views.
        activation: One of `glu`'s.
        gate_up_bias: `[E,2F]`.
        down_bias: `[E,D]`.
        gate_up_scale: With it, `gate_up` and this are stacks of `quantize_weight`'s results.
        down_scale: Likewise for `down`.
        interleaved: Gates and ups alternate in `gate_up` and its bias.
        limit: First cuts each gate to at most this, and each up to within this of 0.
    """
    shim = shim_for(EXPERTS, x)
    of_gate_up, of_down = shim.needs_grad(gate_up), shim.needs_grad(down)
    of_others = any([shim.needs_grad(other) for other in (x, weights, gate_up_bias, down_bias)])
    return EXPERTS.call(
        x=x,
        experts=experts,
        weights=weights,
        gate_up=gate_up,
        down=down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        gate_up_scale=gate_up_scale,
        down_scale=down_scale,
        activation=number_of("moe_experts", "activation", activation, ACTIVATIONS),
        interleaved=interleaved,
        alpha=alpha,
        up_offset=up_offset,
        limit=limit,
        gate_up_needs_grad=of_gate_up,
        down_needs_grad=of_down,
        for_backward=(of_gate_up or of_down or of_others) and shim.is_grad_enabled(),
    )[0]


GROUPED = Operator(
    "grouped_matmul",
    inputs="x weights offsets scale",
    attrs="weights_need_grad",
    outputs="y",
    backward=Operator(
        "grouped_matmul_backward",
        function="grouped_matmul",
        inputs="x weights offsets scale grad_y",
        attrs="weights_need_grad",
        outputs="grad_x grad_weights",
    ),
    autocast="x weights",
)

_INPUTS = "x experts weights gate_up down gate_up_bias down_bias gate_up_scale down_scale"
_ATTRS = "activation interleaved alpha up_offset limit gate_up_needs_grad down_needs_grad"
EXPERTS = Operator(
    "moe_experts",
    inputs=_INPUTS,
    attrs=f"{_ATTRS} for_backward",
    outputs="out preactivation",
    backward=Operator(
        "moe_experts_backward",
        function="moe_experts",
        inputs=f"{_INPUTS} preactivation grad_out",
        attrs=_ATTRS,
        outputs="grad_x grad_weights grad_gate_up grad_down grad_gate_up_bias grad_down_bias",
    ),
    autocast="x gate_up down",
    batched=lambda _: ("x", "experts", "weights", "out", "preactivation"),
)
OPERATORS = (GROUPED, EXPERTS)

for _function in ("grouped_matmul", "moe_experts"):
    declare_autocast(_function, float16="autocast", bfloat16="autocast")
