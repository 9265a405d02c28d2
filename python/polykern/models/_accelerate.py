from __future__ import annotations

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from polykern._arguments import type_name
from polykern.models._batch_norm import swap_batch_norms
from polykern.models._gated_mlp import swap_gated_mlps
from polykern.models._norms import swap_norms
from polykern.models._report import Report
from polykern.models._swapping import is_swapped

_HAS_TRANSFORMERS = (
    find_spec("transformers") and int(metadata.version("transformers").partition(".")[0]) >= 5
)
hugging_face = import_module("polykern.models._hugging_face") if _HAS_TRANSFORMERS else None


def accelerate(model: Any) -> Report:
    """Swaps our operators into a torch model, in place. Its parameters and their names stay."""
    check_model("accelerate", model)
    report = Report()
    for name, module in model.named_modules():
        if is_swapped(module):
            report._skip(name, "it is accelerated already")
    swap_batch_norms(model, report)
    swap_norms(model, report)
    swap_gated_mlps(model, report)
    if hugging_face:
        hugging_face.swap_operators(model, report)
    elif any(type(module).__module__.startswith("transformers.") for module in model.modules()):
        report._skip("", "its layers need transformers 5 or later")
    return report


def release_graphs(model: Any) -> None:
    """Frees the CUDA graph and the cache that `generate` keeps for the model's next call."""
    check_model("release_graphs", model)
    for module in model.modules() if hugging_face else ():
        hugging_face.release(module)  # type: ignore[union-attr]


def check_model(function: str, model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type_name(model)}")
