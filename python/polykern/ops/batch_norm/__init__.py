"""Batch normalisation."""

from __future__ import annotations

from functools import partial

from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> Tensor:
    """Normalises each channel, with torch's conventions. The result keeps x's memory layout.

    Args:
        x: 2 to 5 dimensions.
        running_mean: `[C]`. Training moves it in place, and takes None too.
        running_var: Likewise. It follows the unbiased variance.
        weight: `[C]`, or None for ones.
        bias: `[C]`, or None for zeros.
        training: Normalise by x's own mean and variance, instead of the running ones.
        momentum: The share of the new statistics in the running ones.
        eps: Added to the variance.
        channel_axis: 1 for channels first, and -1 for channels last.
    """
    check_scalars("batch_norm", training=training)
    arguments = {
        "x": x,
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "channel_axis": channel_axis,
    }
    y, _ = TRAIN.call(**arguments, momentum=momentum) if training else EVALUATE.call(**arguments)
    return y


_forward = partial(Operator, function="batch_norm", core="batch_norm")
_backward = partial(
    Operator,
    function="batch_norm",
    core="batch_norm_backward",
    inputs="x weight bias moments grad_y",
    attrs="eps channel_axis",
    outputs="grad_x grad_weight grad_bias",
)
_IN_PLACE = {"next_mean": "running_mean", "next_var": "running_var"}
_CHANNELS = {"running_mean": 0, "running_var": 0, "weight": 0, "bias": 0, "moments": -1}


def _by_channel(call: Call) -> dict[str, int]:
    axis = call.channel_axis
    return {"x": axis, "y": axis, **_CHANNELS} if isinstance(axis, int) else {}


TRAIN = _forward(
    "batch_norm_train",
    inputs="x running_mean running_var weight bias",
    attrs="momentum eps channel_axis unbiased",
    outputs="y moments",
    backward=_backward("batch_norm_train_backward"),
    autocast="x",
    by_channel=_by_channel,
    aliases=_IN_PLACE,
)

EVALUATE = _forward(
    "batch_norm_eval",
    inputs="x running_mean running_var weight bias",
    attrs="eps channel_axis",
    outputs="y moments",
    backward=_backward("batch_norm_eval_backward", constants={"training": False}),
    autocast="x",
    by_channel=_by_channel,
    constants={"training": False},
)

# Training in four steps, without autograd. Between the first two, shards can merge their moments,
# a float64 [3,C] of count, mean and biased variance. Between the last two, they can add their sums.
MOMENTS = _forward("_batch_norm_moments", inputs="x", attrs="channel_axis", outputs="moments")
NORMALISE = _forward(
    "_batch_norm_normalise",
    inputs="x given_moments running_mean running_var weight bias",
    attrs="momentum eps channel_axis",
    outputs="y moments",
    required="given_moments",
    aliases=_IN_PLACE,
)
GRAD_SUMS = _backward("_batch_norm_grad_sums", outputs="sums grad_weight grad_bias")
GRAD_X = _backward(
    "_batch_norm_grad_x",
    inputs="x weight bias moments grad_y given_sums",
    outputs="grad_x",
    required="given_sums",
)

OPERATORS = (TRAIN, EVALUATE, MOMENTS, NORMALISE, GRAD_SUMS, GRAD_X)

declare_autocast("batch_norm", float16="keep", bfloat16="keep")
