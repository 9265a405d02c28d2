"""What is particular to transformers. Importing this registers our implementations with it."""

from __future__ import annotations

from functools import partial
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from polykern.models._hugging_face import attention, experts, functions, masks
from polykern.models._hugging_face.quantizer import record_quantisation
from polykern.models._report import Report

__all__ = ["record_quantisation", "swap_operators"]

_NAME = "polykern"
AttentionInterface.register(_NAME, attention.attend)
AttentionMaskInterface.register(_NAME, masks.make_mask)
ExpertsInterface.register(_NAME, experts.run_experts)


def swap_operators(model: Any, report: Report) -> None:
    functions.swap_functions(model, report)
    _set_implementation(model, report, "attention", "_attn_implementation_internal", attention)
    _set_implementation(model, report, "moe", "_experts_implementation_internal", experts)


def _set_implementation(
    model: Any, report: Report, operator: str, setting: str, family: Any
) -> None:
    """The setting is a configuration's, so all the layers that share one change, or none."""
    owners = {id(m.config): m for m in model.modules() if isinstance(m, PreTrainedModel)}
    by_config: dict[int, dict[str, Any]] = {}
    for name, module in model.named_modules():
        if family.is_layer(module):
            by_config.setdefault(id(getattr(module, "config", None)), {})[name] = module

    for key, layers in by_config.items():
        owner = owners.get(key)
        reason = "it lacks the configuration of a transformers model"
        if owner is not None and getattr(owner.config, setting) == _NAME:
            reason = "it is accelerated already"
        elif owner is not None:
            reason = next(filter(None, (family.why_not(owner, m) for m in layers.values())), "")
        for name in layers:
            report._skip(name, f"{operator}: {reason}") if reason else report._swap(name, operator)
        if owner is not None and not reason:
            before = getattr(owner.config, setting)
            report._undo.append(partial(setattr, owner.config, setting, before))
            setattr(owner.config, setting, _NAME)
