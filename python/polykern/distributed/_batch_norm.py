"""Synchronised batch norm."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.function import once_differentiable

import polykern as pk
from polykern._arguments import check_scalars
from polykern._operator import Tensor, Tensors
from polykern.distributed._ranks import Ranks
from polykern.ops.batch_norm import GRAD_SUMS, GRAD_X, MOMENTS, NORMALISE, TRAIN
from polykern.torch._shim import shim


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
    group: Any = None,
) -> Tensor:
    """`polykern.batch_norm`, which in training normalises by the moments of all ranks' x."""
    check_scalars("batch_norm", training=training)
    inputs = (x, running_mean, running_var, weight, bias)
    if not training:
        return pk.batch_norm(*inputs, eps=eps, channel_axis=channel_axis)
    ranks = Ranks("batch_norm", group, x=x)
    shim.check_types(TRAIN, inputs)
    if torch.is_grad_enabled():
        TRAIN.check_differentiable([t is not None and t.requires_grad for t in inputs])
    inputs = shim.follow_autocast(TRAIN, inputs)
    return _Synchronised.apply(ranks, momentum, eps, channel_axis, *inputs)


def _merged(moments: Tensor) -> Tensor:
    """From `[ranks,3,C]` counts, means and biased variances to those of the whole."""
    counts, means, variances = torch.where(moments[:, :1] > 0, moments, 0).unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return torch.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)])


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ranks: Ranks,
        momentum: float,
        eps: float,
        channel_axis: int,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.ranks, ctx.attrs = ranks, {"eps": eps, "channel_axis": channel_axis}
        (own,) = MOMENTS.call(x=x, channel_axis=channel_axis)
        y, moments = NORMALISE.call(
            x=x,
            given_moments=_merged(ranks.gather(own)),
            running_mean=running_mean,
            running_var=running_var,
            weight=weight,
            bias=bias,
            momentum=momentum,
            **ctx.attrs,
        )
        ctx.save_for_backward(x, weight, bias, moments)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Tensors:
        x, weight, bias, moments = ctx.saved_tensors
        arguments = {"x": x, "weight": weight, "bias": bias, "moments": moments, "grad_y": grad_y}
        sums, grad_weight, grad_bias = GRAD_SUMS.call(**arguments, **ctx.attrs)
        (grad_x,) = GRAD_X.call(**arguments, given_sums=ctx.ranks.sum(sums), **ctx.attrs)
        return None, None, None, None, grad_x, None, None, grad_weight, grad_bias
