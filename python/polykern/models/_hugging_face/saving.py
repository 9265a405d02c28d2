"""Makes `save_pretrained` describe the quantised layers that a model has when it is saved.

Nothing else can: `quantize` may have been given a part of the model or a wrapper around it, and
other models may share its configuration.
"""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from polykern._operator import Tensor
from polykern.models._hugging_face.stored_config import config_of
from polykern.models._linear import Linear
from polykern.models._quantization.stored import Weight, quantized_weights
from polykern.models._report import Report

_KEY = "quantization_config"
# By these, transformers refuses to train or convert a model that it has loaded quantised.
_MARKS = ("hf_quantizer", "is_quantized", "quantization_method")


def register() -> None:
    save = PreTrainedModel.save_pretrained

    @wraps(save)
    def saving(model: Any, *arguments: Any, **keywords: Any) -> Any:
        weights = quantized_weights(model)
        if not weights and not _is_ours(model.config):
            return save(model, *arguments, **keywords)

        call = inspect.signature(save).bind(model, *arguments, **keywords)
        with ExitStack() as stack:
            stack.callback(_set(model.config, _KEY, config_of(weights) if weights else None))
            placeholders = {f"{path}.{x.name}": _placeholder(x) for path, x in weights}
            # Converters that restore a checkpoint's own layout look up the shapes.
            stack.callback(_set(model, "get_parameter", partial(_parameter, model, placeholders)))
            stack.enter_context(
                model.register_state_dict_post_hook(
                    lambda _, state, *__: state.update(placeholders)
                )
            )
            if (state := call.arguments.get("state_dict")) is not None:
                present = [f"{p}.{x.name}" for p, x in weights if f"{p}.{x.keys[0]}" in state]
                call.arguments["state_dict"] = {**state, **{x: placeholders[x] for x in present}}
            if _has_unlike_parts(model, weights):
                call.arguments["save_original_format"] = False
            return save(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = saving


def record_quantisation(model: Any, report: Report) -> None:
    if isinstance(model, PreTrainedModel) and (weights := quantized_weights(model)):
        report._undo.append(_set(model.config, _KEY, config_of(weights)))
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel) and _is_ours(x.config)]
    if not quantized_weights(model):
        for part in parts:
            report._undo += [_set(part, name, None) for name in _MARKS]
            report._undo += [_set(part.config, name, None) for name in (_KEY, "_is_quantized")]


def _is_ours(config: Any) -> bool:
    recorded = vars(config).get(_KEY)
    if isinstance(recorded, dict):
        return recorded.get("quant_method") == "polykern"
    return getattr(recorded, "quant_method", None) == "polykern"


def _set(owner: Any, name: str, value: Any) -> Callable[[], object]:
    """None removes the attribute. Returns what takes the change back."""
    before = vars(owner).pop(name, None)
    if value is not None:
        setattr(owner, name, value)
    return partial(_set, owner, name, before)


def _has_unlike_parts(model: Any, weights: list[tuple[str, Weight]]) -> bool:
    """Whether its checkpoints fuse projections that no longer have one form."""
    conversions = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    forms = {x.module: (x.module.scheme, x.stored()[1].shape[1:]) for _, x in weights}
    targets = [x.target_patterns for x in conversions if isinstance(x, WeightConverter)]
    for patterns in (x for x in targets if len(x) > 1):
        by_parent = defaultdict(set)
        for path, module in model.named_modules():
            if Linear.is_one(module) and any(re.search(x, f"{path}.weight") for x in patterns):
                by_parent[path.rpartition(".")[0]].add(forms.get(module))
        if any(len(found) > 1 for found in by_parent.values()):
            return True
    return False


def _placeholder(weight: Weight) -> Tensor:
    """Without polykern, transformers would draw a missing weight. It refuses a mismatched one."""
    return torch.empty(*[1] * (len(weight.shape) - 2), 0, 0)


def _parameter(model: Any, placeholders: dict[str, Tensor], name: str) -> Tensor:
    return placeholders[name] if name in placeholders else type(model).get_parameter(model, name)
