"""The short depthwise convolution of Mamba and the delta-rule models."""

from __future__ import annotations

from typing import NamedTuple

from polykern._arguments import activations, check_scalars, number_of
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor

ACTIVATIONS = activations(None, "silu")


class ConvResult(NamedTuple):
    y: Tensor
    final_state: Tensor | None


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
) -> ConvResult:
    """Convolves each channel with its own last W steps.

    Args:
        x: `[B,T,C]`, or `[total,C]` with `cu_seqlens`. It may be a transposed view of `[B,C,T]`.
        weight: `[C,W]`, with W up to 8. Its last column multiplies the current step.
        bias: `[C]`.
        activation: None or "silu".
        initial_state: `[N,W-1,C]` in x's dtype: the inputs before each sequence, oldest first.
        output_final_state: Also return each sequence's last inputs, in that form.
        cu_seqlens: `[N+1]` offsets of packed sequences.
        valid: `[B,2]`: the first step and the end of each padded row.

    Returns:
        `(y, final_state)`, where y is like x. Both carry gradients.
    """
    check_scalars("causal_conv1d", output_final_state=output_final_state)
    outputs = (CONVOLUTION if output_final_state else WITHOUT_STATE).call(
        x=x,
        weight=weight,
        bias=bias,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        valid=valid,
        activation=number_of("causal_conv1d", "activation", activation, ACTIVATIONS),
    )
    return ConvResult(outputs[0], outputs[1] if output_final_state else None)


def causal_conv1d_decode(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` for new tokens, with its state updated in place. It has no gradient.

    Args:
        state: A pool of `[N,W-1,C]` states, in x's dtype. They may keep more than W-1 steps.
        state_indices: Each sequence's row in the pool. They are distinct, or -1 for padding, whose
            result is zero. By default, sequence i has row i.
    """
    return DECODE.call(
        x=x,
        weight=weight,
        state=state,
        bias=bias,
        state_indices=state_indices,
        cu_seqlens=cu_seqlens,
        activation=number_of("causal_conv1d_decode", "activation", activation, ACTIVATIONS),
    )[0]


def _batched(call: Call) -> tuple[str, ...]:
    return ("x", "y", "initial_state", "valid", "final_state") if call.cu_seqlens is None else ()


def _decode_batched(call: Call) -> tuple[str, ...]:
    return ("x", "y", "state") if call.cu_seqlens is None and call.state_indices is None else ()


def _by_channel(_: Call) -> dict[str, int]:
    tokens = dict.fromkeys(("x", "y", "initial_state", "final_state", "state"), -1)
    return tokens | {"weight": 0, "bias": 0}


def _differentiable(name: str, outputs: str, output_grads: str) -> Operator:
    inputs = "x weight bias cu_seqlens initial_state valid"
    backward = Operator(
        f"{name}_backward",
        function="causal_conv1d",
        core="causal_conv1d_backward",
        inputs=f"{inputs} {output_grads}",
        attrs="activation",
        outputs="grad_x grad_weight grad_bias grad_initial_state",
    )
    return Operator(
        name,
        function="causal_conv1d",
        core="causal_conv1d",
        inputs=inputs,
        attrs="activation",
        outputs=outputs,
        backward=backward,
        autocast="x initial_state",
        batched=_batched,
        by_channel=_by_channel,
    )


CONVOLUTION = _differentiable("causal_conv1d", "y final_state", "grad_y grad_final_state")
WITHOUT_STATE = _differentiable("_causal_conv1d_without_state", "y", "grad_y")
DECODE = Operator(
    "causal_conv1d_decode",
    inputs="x weight state bias state_indices cu_seqlens",
    attrs="activation",
    outputs="y",
    autocast="x",
    batched=_decode_batched,
    by_channel=_by_channel,
)
OPERATORS = (CONVOLUTION, WITHOUT_STATE, DECODE)

for _function in ("causal_conv1d", "causal_conv1d_decode"):
    declare_autocast(_function, float16="keep", bfloat16="keep")
