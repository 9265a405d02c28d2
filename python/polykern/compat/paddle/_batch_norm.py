from __future__ import annotations

import sys
from typing import Any

from polykern._arguments import check_numbers, check_scalars, type_name
from polykern._operator import Tensor, Tensors
from polykern.compat.paddle._flags import is_set
from polykern.ops.batch_norm import EVALUATE, TRAIN

_CHANNEL_AXES = {"NC": 1, "NCL": 1, "NCHW": 1, "NCDHW": 1, "NLC": -1, "NHWC": -1, "NDHWC": -1}
_FLAG = "FLAGS_batch_norm_use_miopen"


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """As in Paddle, `momentum` is the share of the old statistics, and the variance is biased."""
    if data_format not in _CHANNEL_AXES:
        raise ValueError(
            f"batch_norm: data_format must be one of {list(_CHANNEL_AXES)}, got {data_format!r}"
        )
    check_scalars("batch_norm", training=training, use_global_stats=use_global_stats)
    check_numbers("batch_norm", momentum=momentum)
    if not 0 <= momentum <= 1:
        raise ValueError(f"batch_norm: momentum must be between 0 and 1, got {momentum}")
    axis, inputs = _CHANNEL_AXES[data_format], (x, running_mean, running_var, weight, bias)
    uses_batch = training if use_global_stats is None else not use_global_stats

    if is_set(_FLAG):
        return _frameworks_own(inputs, uses_batch, momentum, epsilon, data_format)
    arguments = {
        "x": x,
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
        "eps": epsilon,
        "channel_axis": axis,
    }
    if not uses_batch:
        return EVALUATE.call(**arguments)[0]
    shape = list(getattr(x, "shape", ()))
    if len(shape) >= 2 and all(size == 1 for i, size in enumerate(shape) if i != axis % len(shape)):
        return x * 1  # Paddle passes one value for each channel through, and updates nothing.
    return TRAIN.call(**arguments, momentum=1 - momentum, unbiased=False)[0]


def _frameworks_own(
    inputs: Tensors, uses_batch: bool, momentum: float, epsilon: float, data_format: str
) -> Tensor:
    """The operator that reaches MIOpen or cuDNN."""
    x, *rest = inputs
    libraries = {base.__module__.partition(".")[0] for base in type(x).__mro__}
    if "paddle" in libraries:
        own = sys.modules["paddle"].nn.functional.batch_norm
        return own(*inputs, uses_batch, momentum, epsilon, data_format)

    for library in libraries & {"torch", "oneflow"}:
        functional: Any = sys.modules[library].nn.functional
        axis = _CHANNEL_AXES[data_format]
        y = functional.batch_norm(x.transpose(1, axis), *rest, uses_batch, 1 - momentum, epsilon)
        return y.transpose(1, axis)
    raise NotImplementedError(
        f"batch_norm: under {_FLAG}, x must be a torch, Paddle or OneFlow tensor, "
        f"got {type_name(x)}"
    )
