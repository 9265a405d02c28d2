"""Calls that a swapped layer leaves to its own code, and how the user hears of them."""

from __future__ import annotations

import logging
import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from polykern._operator import Tensor
from polykern.models._report import Report
from polykern.torch._private import is_in_forward_mode, is_under_torch_func

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_places: WeakKeyDictionary[Any, tuple[ref[Report], str]] = WeakKeyDictionary()


def why_not_now(*tensors: Tensor | None) -> str | None:
    """What torch's own operators serve and ours do not."""
    if not torch.compiler.is_dynamo_compiling():
        if is_under_torch_func() or is_in_forward_mode():
            return "it runs under torch.func or forward-mode differentiation"
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            return "it is being exported to ONNX"
    for x in tensors:
        if x is None:
            continue
        if not (x.is_cuda or x.is_cpu or x.is_meta):
            return f"it runs on {x.device.type}"
        if x.dtype not in _DTYPES and (x.dtype != torch.float64 or x.is_cuda):
            return f"it is given {x.dtype} on {x.device.type}"
        if x.is_nested or hasattr(type(x), "device_mesh"):
            return "it is given a nested or distributed tensor"
    return None


def report_to(report: Report, name: str, module: Any) -> None:
    _places[module] = ref(report), name


def decline(layer: Any, operator: str, reason: str) -> None:
    """Under torch.compile, only the layer's class is known."""
    _record(type(layer) if torch.compiler.is_dynamo_compiling() else layer, operator, reason)


@torch.compiler.assume_constant_result  # So torch.compile runs it once, as it traces.
def _record(layer: Any, operator: str, reason: str) -> None:
    is_class, reason = isinstance(layer, type), f"{operator}: {reason}"
    for module in [x for x in _places if isinstance(x, layer)] if is_class else [layer]:
        reference, name = _places.get(module, (lambda: None, ""))
        if (report := reference()) and reason not in report.skipped.get(name, ""):
            report._skip(name, reason)
    _log_once((layer if is_class else type(layer)).__name__, reason)


@cache
def _log_once(layer: str, reason: str) -> None:
    logging.getLogger("polykern").warning(f"polykern: {layer} runs its own code for {reason}")
