"""`a8w8_linear` for models, which are often run without `no_grad`. Only a backward pass raises."""

from __future__ import annotations

from typing import Any

import torch

import polykern as pk
from polykern._operator import GradientError, Tensor

_MESSAGE = 'a layer quantised as "a8w8" has no gradient. Use "w8" to train.'


def a8w8_linear(x: Tensor, qweight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    if not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
        return pk.a8w8_linear(x, qweight, scale, bias)
    if not torch.compiler.is_compiling():
        return _Eager.apply(x, qweight, scale, bias)
    # A graph traces the backward pass at once, so it gets an operator that raises when it runs.
    out = pk.a8w8_linear(x.detach(), qweight, scale, None if bias is None else bias.detach())
    return out + _zero(x) if bias is None else out + (_zero(x) + _zero(bias))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Tensor:
        return pk.a8w8_linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise GradientError(_MESSAGE)


@torch.library.custom_op("polykern_models::zero", mutates_args=())
def _zero(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(())


@torch.library.custom_op("polykern_models::refuse_gradient", mutates_args=())
def _refuse(grad: torch.Tensor) -> torch.Tensor:
    raise GradientError(_MESSAGE)


def _keep_shape(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


_zero.register_fake(lambda x: x.new_empty(()))
_refuse.register_fake(torch.empty_like)
_zero.register_autograd(
    lambda ctx, grad: _refuse(grad).expand(ctx.shape), setup_context=_keep_shape
)
