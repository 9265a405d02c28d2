"""The cross-entropy loss, alone and fused with the output layer."""

from __future__ import annotations

from polykern._arguments import number_of
from polykern._autocast import declare_autocast
from polykern._dispatch import shim_for
from polykern._operator import Operator, Tensor

REDUCTIONS = {"mean": 0, "sum": 1, "none": 2}


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of the logits' softmax, with no float32 copy of them.

    Args:
        logits: `[...,V]`.
        labels: `[...]`: a class, or `ignore_index`, for each token.
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over all classes.
        softcap: Unless it is 0, logits become `softcap * tanh(logits / softcap)`.
        logit_scale: Multiplies the logits, before any cap.
        z_loss: Each token's loss gains this times the square of its logsumexp.

    Returns:
        The loss in float32, or in float64 for such logits. It is 0 if every label is ignored.
    """
    return CROSS_ENTROPY.call(
        logits=logits,
        reduction=number_of("cross_entropy", "reduction", reduction, REDUCTIONS),
        labels=labels,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        logit_scale=logit_scale,
        z_loss=z_loss,
    )[0]


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T + bias`, with a few thousand tokens' logits at a time.

    Args:
        x: `[...,D]`.
        weight: `[V,D]`, in x's dtype.
        labels: `[...]`. The options are those of `cross_entropy`.
        bias: `[V]`, of any floating dtype.
    """
    shim = shim_for(LINEAR, x)
    of_x, of_weight, of_bias = shim.needs_grad(x), shim.needs_grad(weight), shim.needs_grad(bias)
    return LINEAR.call(
        x=x,
        weight=weight,
        bias=bias,
        reduction=number_of("linear_cross_entropy", "reduction", reduction, REDUCTIONS),
        labels=labels,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        logit_scale=logit_scale,
        z_loss=z_loss,
        x_needs_grad=of_x,
        weight_needs_grad=of_weight,
        for_backward=(of_x or of_weight or of_bias) and shim.is_grad_enabled(),
    )[0]


_ATTRS = "ignore_index reduction label_smoothing softcap logit_scale z_loss"
_LINEAR_ATTRS = f"{_ATTRS} x_needs_grad weight_needs_grad"
_EARLY = "early_x early_weight early_bias"

CROSS_ENTROPY = Operator(
    "cross_entropy",
    inputs="logits labels",
    attrs=_ATTRS,
    outputs="loss",
    backward=Operator(
        "cross_entropy_backward",
        function="cross_entropy",
        inputs="logits labels grad_loss",
        attrs=_ATTRS,
        outputs="grad_logits",
    ),
    autocast="logits",
)
LINEAR = Operator(
    "linear_cross_entropy",
    inputs="x weight labels bias",
    attrs=f"{_LINEAR_ATTRS} for_backward",
    outputs=f"loss {_EARLY}",
    backward=Operator(
        "linear_cross_entropy_backward",
        function="linear_cross_entropy",
        inputs=f"x weight labels bias {_EARLY} grad_loss",
        attrs=_LINEAR_ATTRS,
        outputs="grad_x grad_weight grad_bias",
    ),
    autocast="x weight",
)
OPERATORS = (CROSS_ENTROPY, LINEAR)

declare_autocast("cross_entropy", float16="keep", bfloat16="keep")
declare_autocast("linear_cross_entropy", float16="autocast", bfloat16="autocast")
