from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

from torch import nn

from polykern._operator import Tensor
from polykern.models._accelerate import check_model, hugging_face
from polykern.models._quantization.adapters import adapters_in
from polykern.models._quantization.choosing import Target, checked_request, choose, is_offloaded
from polykern.models._quantization.moments import Moments
from polykern.models._quantization.rounding import round_weight
from polykern.models._quantization.stored import (
    BITS,
    Weight,
    appoint_witnesses,
    quantized_weights,
)
from polykern.models._report import Report


def quantize(
    model: Any,
    scheme: str,
    *,
    group_size: int | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Quantises a torch model's linear layers and stacked experts, in place.

    The report holds the original weights for `undo`, so drop it to free them.

    Args:
        scheme: "a8w8" multiplies in int8. "w8" and "w4" quantise only the weights.
        group_size: 32, 64 or 128 weights to a scale. By default "w4" takes 32, and the others have
            one scale a row. "a8w8" has no groups.
        include: Glob patterns of module names. Only the layers in those modules are quantised.
        exclude: Patterns of the modules to leave.
        calibration: Batches of the model's inputs, each a tensor, or a tuple or mapping of
            arguments. The weights are rounded so as to keep each layer's outputs on them.
    """
    check_model("quantize", model)
    request = checked_request("quantize", scheme, group_size, include, exclude)
    report = Report()
    targets = choose(model, request, report)
    if not targets and "it is quantised already" in report.skipped.values():
        raise ValueError("quantize: model must not be quantised already, got one that is")

    report.bytes_before = _bytes_of(model)
    try:
        if calibration is None:
            for target in targets:
                _convert(report, target)
        else:
            calibrate = import_module("polykern.models._quantization.calibration").calibrate
            calibrate(model, targets, calibration, partial(_convert, report))
    except BaseException:
        report.undo()
        raise
    report.swapped = {x.path: x.scheme for x in targets}
    return _finish(model, report)


def dequantize(model: Any) -> Report:
    """Turns a model's quantised layers back into float ones, in place.

    They hold the rounded values, and can be trained unless the model has adapters. The report holds
    the quantised weights for `undo`.
    """
    check_model("dequantize", model)
    weights = quantized_weights(model)
    for path, weight in weights:
        if is_offloaded(weight.module):
            raise ValueError(f"dequantize: model must not be offloaded, got one whose {path} is")
    report, is_trainable = Report(), not adapters_in(model)
    report.bytes_before = _bytes_of(model)
    report._undo.append(partial(appoint_witnesses, model))
    try:
        for path, weight in weights:
            module, floats = weight.module, nn.Parameter(weight.dequantized(), is_trainable)
            stored = module.scheme, *weight.stored(), module.is_in_rwkv
            weight.restore(floats)
            report._undo.append(partial(_store_again, weight, *stored))
            report.swapped[path] = str(floats.dtype).removeprefix("torch.")
    except BaseException:
        report.undo()
        raise
    return _finish(model, report)


def _convert(report: Report, target: Target, moments: list[Moments] | None = None) -> None:
    weight = target.weight
    original = weight.module._parameters[weight.name]
    matrices = weight.oriented(original.detach())
    try:
        stored = round_weight(matrices, BITS[target.scheme], target.group, moments)
    except FloatingPointError as error:
        raise ValueError(f"quantize: calibration gives {target.path} {error}") from None
    weight.store(target.scheme, *stored, target.is_in_rwkv)
    report._undo.append(partial(_restore, weight, original))


def _restore(weight: Weight, original: Tensor) -> None:
    """The original catches up with what has happened to the model since."""
    now = getattr(weight.module, weight.name)
    original.data = original.data.to(now.device, now.dtype)
    if (factor := getattr(weight.module, "rescaled_by", 1)) != 1:
        original.data.mul_(factor)
    weight.restore(original)


def _store_again(
    weight: Weight, scheme: str, qweight: Tensor, scale: Tensor, is_in_rwkv: bool
) -> None:
    device = getattr(weight.module, weight.name).device
    weight.store(scheme, qweight.to(device), scale.to(device), is_in_rwkv)


def _finish(model: Any, report: Report) -> Report:
    appoint_witnesses(model)
    report.bytes_after = _bytes_of(model)
    if hugging_face:
        hugging_face.record_quantisation(model, report)
    return report


def _bytes_of(model: Any) -> int:
    return sum(x.numel() * x.element_size() for x in chain(model.parameters(), model.buffers()))
