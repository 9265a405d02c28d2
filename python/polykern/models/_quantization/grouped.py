"""Sorted rows times their experts' quantised matrices."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._quantization.stored import dequantize


@torch.library.custom_op("polykern_models::grouped_linear", mutates_args=())
def grouped_linear(
    x: torch.Tensor,
    qweight: torch.Tensor,
    scale: torch.Tensor,
    offsets: torch.Tensor,
    is_backward: bool = False,
) -> torch.Tensor:
    """One product for each expert that has rows. Rows after the last expert's are zero."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return without_waiting(x, qweight, scale, offsets, is_backward)
    y = _allocate(x, qweight, scale, offsets, is_backward)
    bounds = offsets.tolist()
    for expert, (begin, end) in enumerate(pairwise(bounds)):
        if begin < end:
            rows, stored = x[begin:end], (qweight[expert], scale[expert])
            y[begin:end] = (
                rows @ pk.dequantize_weight(*stored, x.dtype)
                if is_backward
                else pk.weight_only_linear(rows, *stored)
            )
    y[bounds[-1] :] = 0
    return y


def without_waiting(
    x: Tensor, qweight: Tensor, scale: Tensor, offsets: Tensor, is_backward: bool
) -> Tensor:
    """The host can't learn the offsets, so it dequantises each row's matrix, or else all."""
    places = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
    is_few = len(x) < len(qweight)
    chosen = torch.bucketize(places, offsets[1:-1], right=True) if is_few else slice(None)
    matrices = dequantize(qweight[chosen], scale[chosen], x.dtype)
    matrices = matrices if is_backward else matrices.mT
    if is_few:
        y = torch.bmm(x[:, None], matrices)[:, 0]
    else:
        y = torch.nn.functional.grouped_mm(x.contiguous(), matrices, offs=offsets[1:])
    return y.masked_fill((places >= offsets[-1])[:, None], 0)


def _allocate(x: Tensor, qweight: Tensor, _: Tensor, __: Tensor, is_backward: bool = False) -> Any:
    size = qweight.shape[2] * (2 if qweight.dtype == torch.uint8 else 1)
    return x.new_empty(x.shape[0], size if is_backward else qweight.shape[1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.is_backward = inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grouped_linear(grad, *ctx.saved_tensors, not ctx.is_backward), None, None, None, None


grouped_linear.register_fake(_allocate)
grouped_linear.register_autograd(_backward, setup_context=_keep)
