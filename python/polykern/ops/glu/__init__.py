"""Gated linear units."""

from __future__ import annotations

from polykern._arguments import activations, number_of
from polykern._autocast import declare_autocast
from polykern._operator import Operator, Tensor

ACTIVATIONS = activations("silu", "gelu", "gelu_tanh", "relu", "sigmoid")


def glu(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, as in SwiGLU and GeGLU.

    Args:
        gate: `[...,F]`. Without `up` it is `[...,2F]`, with the gate's half first.
        up: Like `gate`.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "sigmoid".
    """
    return GLU.call(
        gate=gate, up=up, activation=number_of("glu", "activation", activation, ACTIVATIONS)
    )[0]


def _backward(name: str, outputs: str) -> Operator:
    return Operator(
        name,
        function="glu",
        core="glu_backward",
        inputs="gate up grad_out",
        attrs="activation",
        outputs=outputs,
    )


GLU = Operator(
    "glu",
    inputs="gate up",
    attrs="activation",
    outputs="out",
    backward=_backward("glu_backward", "grad_gate grad_up"),
    autocast="gate up",
    batched=lambda call: ("gate", "up", "out") if len(call.gate.shape) > 1 else (),
    by_channel=lambda call: {} if call.up is None else {"gate": -1, "up": -1, "out": -1},
)
# For a layer that does not keep the forward pass's result.
RECOMPUTING = _backward("_glu_recomputing_backward", "grad_gate grad_up recomputed")
OPERATORS = (GLU, RECOMPUTING)

declare_autocast("glu", float16="autocast", bfloat16="autocast")
