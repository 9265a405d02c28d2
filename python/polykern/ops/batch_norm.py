"""Batch normalisation."""

from __future__ import annotations

from polykern._arguments import check_scalars, check_size, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import Allocator, Attr, Input, Operator, Output, Tensor, Tensors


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
    inputs = (x, running_mean, running_var, weight, bias)
    if training:
        return call(TRAIN, inputs, (momentum, eps, channel_axis, True))[0]
    return call(EVALUATE, inputs, (eps, channel_axis))[0]


def _per_channel(new: Allocator, rows: int, x: Tensor, channel_axis: int) -> Tensor:
    rank = len(x.shape)
    if not 2 <= rank <= 5:
        raise wrong_shape("batch_norm", "x", "[N,C] to [N,C,D,H,W], in any order", x)
    check_size("batch_norm", "channel_axis", channel_axis, -rank, rank - 1)
    return new.empty((rows, x.shape[channel_axis]), "float64", x)


def _allocate(new: Allocator, x: Tensor, channel_axis: int) -> Tensors:
    moments = _per_channel(new, 3, x, channel_axis)
    return new.laid_out_like(x), moments


def _parameter_grads(new: Allocator, *parameters: Tensor) -> Tensors:
    return tuple([None if tensor is None else new.like(tensor) for tensor in parameters])


_X = Input("x", grad=True, autocast="policy")
_RUNNING = ("running_mean", "running_var")
_UPDATED = tuple(Input(name, optional=True, written=True) for name in _RUNNING)
_IN_PLACE = {"next_mean": "running_mean", "next_var": "running_var"}
_PARAMETERS = tuple(Input(name, optional=True, grad=True) for name in ("weight", "bias"))
_FIXED_PARAMETERS = tuple(Input(spec.name, optional=True) for spec in _PARAMETERS)
_EPS, _AXIS = Attr("eps", "float", 1e-5), Attr("channel_axis", "int", 1)
_MOMENTUM = Attr("momentum", "float", 0.1)
_OUTPUTS = (Output("y", grad=True), Output("moments"))
_BACKWARD_INPUTS = (Input("x"), *_FIXED_PARAMETERS, Input("moments"), Input("grad_y"))


def _backward(name: str, training: bool) -> Operator:
    return Operator(
        name,
        function="batch_norm",
        lead="x",
        inputs=_BACKWARD_INPUTS,
        attrs=(_EPS, _AXIS),
        outputs=(Output("grad_x"), Output("grad_weight"), Output("grad_bias")),
        allocate=lambda new, x, weight, bias, *_: (
            new.laid_out_like(x),
            *_parameter_grads(new, weight, bias),
        ),
        core="batch_norm_backward",
        constants={"training": training},
    )


TRAIN = Operator(
    "batch_norm_train",
    function="batch_norm",
    lead="x",
    inputs=(_X, *_UPDATED, *_PARAMETERS),
    attrs=(_MOMENTUM, _EPS, _AXIS, Attr("unbiased", "bool", True)),
    outputs=_OUTPUTS,
    allocate=lambda new, x, *rest: _allocate(new, x, channel_axis=rest[-2]),
    backward=_backward("batch_norm_train_backward", training=True),
    core="batch_norm",
    aliases=_IN_PLACE,
)

EVALUATE = Operator(
    "batch_norm_eval",
    function="batch_norm",
    lead="x",
    inputs=(_X, *(Input(name, optional=True) for name in _RUNNING), *_PARAMETERS),
    attrs=(_EPS, _AXIS),
    outputs=_OUTPUTS,
    allocate=lambda new, x, *rest: _allocate(new, x, channel_axis=rest[-1]),
    backward=_backward("batch_norm_eval_backward", training=False),
    core="batch_norm",
    constants={"training": False},
)

# Training in four steps, without autograd. Between the first two, shards can merge their moments,
# a float64 [3,C] of count, mean and biased variance. Between the last two, they can add their sums.
MOMENTS = Operator(
    "_batch_norm_moments",
    function="batch_norm",
    lead="x",
    inputs=(Input("x"),),
    attrs=(_AXIS,),
    outputs=(Output("moments"),),
    allocate=lambda new, x, channel_axis: (_per_channel(new, 3, x, channel_axis),),
    core="batch_norm",
)

NORMALISE = Operator(
    "_batch_norm_normalise",
    function="batch_norm",
    lead="x",
    inputs=(Input("x"), Input("given_moments"), *_UPDATED, *_FIXED_PARAMETERS),
    attrs=(_MOMENTUM, _EPS, _AXIS),
    outputs=(Output("y"), Output("moments")),
    allocate=lambda new, x, *rest: _allocate(new, x, channel_axis=rest[-1]),
    core="batch_norm",
    aliases=_IN_PLACE,
)

GRAD_SUMS = Operator(
    "_batch_norm_grad_sums",
    function="batch_norm",
    lead="x",
    inputs=_BACKWARD_INPUTS,
    attrs=(_EPS, _AXIS),
    outputs=(Output("sums"), Output("grad_weight"), Output("grad_bias")),
    allocate=lambda new, x, weight, bias, *rest: (
        _per_channel(new, 2, x, channel_axis=rest[-1]),
        *_parameter_grads(new, weight, bias),
    ),
    core="batch_norm_backward",
)

GRAD_X = Operator(
    "_batch_norm_grad_x",
    function="batch_norm",
    lead="x",
    inputs=(*_BACKWARD_INPUTS, Input("given_sums")),
    attrs=(_EPS, _AXIS),
    outputs=(Output("grad_x"),),
    allocate=lambda new, x, *_: (new.laid_out_like(x),),
    core="batch_norm_backward",
)

OPERATORS = (TRAIN, EVALUATE, MOMENTS, NORMALISE, GRAD_SUMS, GRAD_X)

declare_autocast("batch_norm", float16="keep", bfloat16="keep")
