"""RMS norm and layer norm."""

from __future__ import annotations

from typing import Any

from polykern._arguments import activations, number_of
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor

GATES = activations("silu", "sigmoid")


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Any:
    """Divides each row by the root of its mean square plus `eps`, and scales it.

    Args:
        x: `[...,D]`.
        weight: `[D]`, of any floating dtype. The scale is `offset + weight`, or 1 without one.
        offset: It is 1 for Gemma and Qwen3.5.
        residual: Shaped like x, in x's dtype or float32. `x + residual` is then normalised.
        gate: Like x. The result is multiplied by its activation.
        gate_activation: "silu" or "sigmoid".

    Returns:
        y, in x's dtype. With a residual it returns `(y, x + residual)`, and the second has the
        residual's dtype.
    """
    activation = number_of("rms_norm", "gate_activation", gate_activation, GATES)
    if residual is None:
        return RMS_NORM.call(
            x=x, weight=weight, gate=gate, eps=eps, offset=offset, gate_activation=activation
        )[0]
    return ADD_RMS_NORM.call(
        x=x,
        weight=weight,
        gate=gate,
        residual=residual,
        eps=eps,
        offset=offset,
        gate_activation=activation,
    )


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Any:
    """Gives each row a mean of 0 and a variance of 1, and then scales and shifts it.

    Args:
        x: `[...,D]`.
        weight: `[D]`, of any floating dtype, and so is `bias`.
        residual: As in `rms_norm`.

    Returns:
        y, in x's dtype, or with a residual `(y, x + residual)`.
    """
    if residual is None:
        return LAYER_NORM.call(x=x, weight=weight, bias=bias, eps=eps)[0]
    return ADD_LAYER_NORM.call(x=x, weight=weight, bias=bias, residual=residual, eps=eps)


def _batched(call: Call) -> tuple[str, ...]:
    return ("x", "residual", "gate", "y", "total") if len(call.x.shape) > 1 else ()


def _by_head(call: Call) -> dict[str, int]:
    return dict.fromkeys(_batched(call), -2) if len(call.x.shape) > 2 else {}


def _operators(function: str, extra: str, attrs: str) -> tuple[Operator, Operator]:
    """With a residual, the backward pass keeps only the total."""
    grads = f"grad_x grad_weight grad_{extra}"
    shared: dict[str, Any] = {"function": function, "attrs": attrs}
    forward: dict[str, Any] = shared | {"core": function, "autocast": "x gate"}
    forward |= {"batched": _batched, "by_channel": _by_head}
    backward: dict[str, Any] = shared | {"core": f"{function}_backward", "lead": "grad_y"}
    plain = Operator(
        function,
        inputs=f"x weight {extra}",
        outputs="y",
        backward=Operator(
            f"{function}_backward", inputs=f"x weight {extra} grad_y", outputs=grads, **backward
        ),
        **forward,
    )
    adding = Operator(
        f"add_{function}",
        inputs=f"x residual weight {extra}",
        outputs="y total",
        required="residual",
        backward=Operator(
            f"add_{function}_backward",
            inputs=f"total weight {extra} grad_y grad_total",
            outputs=f"{grads} grad_residual",
            **backward,
        ),
        shared_grads={"residual": "x"},
        **forward,
    )
    return plain, adding


RMS_NORM, ADD_RMS_NORM = _operators("rms_norm", "gate", "eps offset gate_activation")
LAYER_NORM, ADD_LAYER_NORM = _operators("layer_norm", "bias", "eps")
OPERATORS = (RMS_NORM, ADD_RMS_NORM, LAYER_NORM, ADD_LAYER_NORM)

for _function in ("rms_norm", "layer_norm"):
    declare_autocast(_function, float16="keep", bfloat16="keep")
