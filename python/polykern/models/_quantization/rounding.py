"""Rounds a model's weights to the stored format, with less error than `quantize_weight`'s rule."""

from __future__ import annotations

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._quantization.moments import Moments
from polykern.models._quantization.stored import empty_stored

_LEVELS = {4: (-8, 7), 8: (-127, 127)}
# The levels at which a group's extreme weight is tried.
_REACHES = (-8.0, -7.5, -7.0, -8.5, -9.0)
_BLOCK = 128
_DAMPING, _SCARCITY = 0.01, 0.1


def round_weight(
    weight: Tensor, bits: int, group: int | None, moments: list[Moments] | None = None
) -> tuple[Tensor, Tensor]:
    """`qweight` and `scale` for a matrix or a stack. `moments` describes each matrix's inputs."""
    *_, channels, size = weight.shape
    qweight, scale = empty_stored(weight, weight.shape, bits, group and size // group)
    if weight.is_meta or not weight.numel():
        return qweight, scale.zero_()
    stack = weight if weight.ndim == 3 else weight[None]
    codes, scales = qweight.view(*stack.shape[:2], -1), scale.view(*stack.shape[:2], -1)
    with torch.autocast(weight.device.type, enabled=False):
        if moments is None:
            # A CPU's slices stay in its cache.
            step = max((2**18 if weight.is_cpu else 2**24) // size, 1)
            for i, matrix in enumerate(stack):
                for j in range(0, channels, step):
                    rows = slice(j, j + step)
                    codes[i, rows], scales[i, rows] = _nearest(matrix[rows], bits, group)
        else:
            step = max(2**26 // (size * max(size, channels)), 1)
            for i in range(0, len(stack), step):
                part = slice(i, i + step)
                codes[part], scales[part] = _compensated(stack[part], bits, group, moments[part])
    return qweight, scale


def _nearest(rows: Tensor, bits: int, group: int | None) -> tuple[Tensor, Tensor]:
    if bits == 8:
        qweight, scale = pk.quantize_weight(rows, group_size=group)
        return qweight, scale.view(len(rows), -1)
    groups = rows.float().contiguous().unflatten(-1, (-1, group))
    scale = _best_scales(groups, None)
    return _packed(_levels(groups * _inverse(scale), bits).flatten(-2), bits), scale[..., 0]


def _best_scales(groups: Tensor, importance: Tensor | None) -> Tensor:
    """Tries each reach, fits a scale to the levels that it gives, and keeps the least error.

    A scale has the sign that sends its group's extreme towards -8, which has no positive twin.
    Without data, errors are weighed by the weights' squares, since clipping the large ones costs
    more than their share of the squared error.
    """
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(most > -least, most, least)
    ratios = (groups / extreme).nan_to_num_(0)
    importance = ratios.square() if importance is None else importance
    weighted = importance * ratios
    best_gain, best = torch.zeros_like(extreme), torch.full_like(extreme, 1 / _REACHES[0])
    for reach in _REACHES:
        levels = _levels(ratios * reach, 4)
        along = (weighted * levels).sum(-1, keepdim=True)
        fitted = along / levels.square_().mul_(importance).sum(-1, keepdim=True)
        gain = along * fitted
        best, best_gain = torch.where(gain > best_gain, fitted, best), torch.fmax(gain, best_gain)
    return best * extreme


def _compensated(
    stack: Tensor, bits: int, group: int | None, moments: list[Moments]
) -> tuple[Tensor, Tensor]:
    """GPTQ: each column is rounded so as to make up for the errors of those rounded before it.

    With the Hessian `L D Lᵀ`, a row's errors `e` cost `Σ D[k] (e L)[k]²`. Term k depends on the
    columns from k on, so they are taken from the last, and those with the largest inputs go there.
    """
    (count, channels, size), stack = stack.shape, stack.float()
    hessians = torch.stack([_hessian(x) for x in moments])
    importance = hessians.diagonal(0, 1, 2).clone()
    if bits == 8:
        scale = _nearest(stack.flatten(0, 1), bits, group)[1].view(count, channels, -1)
    else:
        groups = stack.unflatten(-1, (-1, group))
        scale = _best_scales(groups, importance.view(count, 1, -1, group))[..., 0]

    order, each = importance.argsort(stable=True), torch.arange(count, device=stack.device)[:, None]
    hessians = hessians[each[..., None], order[..., None], order[:, None]]
    lower = torch.linalg.cholesky(hessians)
    feedback = lower.div_(lower.diagonal(0, 1, 2)[:, None].clone()).mT
    del hessians
    # From here on a column of weights is a row, and it is replaced by its errors.
    errors = stack.mT[each, order]
    levels = torch.empty_like(errors)
    for end in range(size, 0, -_BLOCK):
        begin = max(end - _BLOCK, 0)
        block, near = errors[:, begin:end], feedback[:, begin:end, begin:end].contiguous()
        wanted = torch.baddbmm(block, feedback[:, begin:end, end:], errors[:, end:])
        steps = scale.mT[each, order[:, begin:end] // (group or size)]
        inverses = _inverse(steps)
        for k in reversed(range(end - begin)):
            at, later = slice(k, k + 1), slice(k + 1, None)
            column = torch.baddbmm(wanted[:, at], near[:, at, later], block[:, later])
            rounded = _levels(column.mul_(inverses[:, at]), bits)
            levels[:, begin + k] = rounded[:, 0]
            block[:, at].addcmul_(rounded, steps[:, at], value=-1)
    return _packed(levels[each, order.argsort()].mT, bits), scale


def _hessian(moments: Moments) -> Tensor:
    """Damped the more the fewer its samples are, so that a rare expert is not fitted to them."""
    gram = moments.take()
    mean = gram.diagonal().mean()
    if not mean.isfinite():
        raise FloatingPointError("inputs that are not finite")
    damping = _DAMPING + _SCARCITY * moments.size / max(moments.count, 1)
    # The factor outweighs float32's rounding in the few channels that hold huge inputs.
    gram.div_(mean if mean > 0 else 1).diagonal().mul_(1 + 1e-4).add_(damping)
    return gram


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num_(0, 0, 0)


def _levels(ratios: Tensor, bits: int) -> Tensor:
    return ratios.round_().clamp_(*_LEVELS[bits])


def _packed(levels: Tensor, bits: int) -> Tensor:
    levels = levels.nan_to_num_(0)
    if bits == 8:
        return levels.to(torch.int8)
    return (levels[..., ::2] + 16 * levels[..., 1::2] + 8 * 17).to(torch.uint8)
