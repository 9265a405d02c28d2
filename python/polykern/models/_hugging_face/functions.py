"""Rewrites the forwards of transformers' layers, by each rule that concerns them."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel

from polykern.models._hugging_face import (
    attention,
    convolution,
    delta_rule,
    loss,
    packing,
    residuals,
    rotation,
    rwkv,
)
from polykern.models._report import Report
from polykern.models._rewriting import Source, has_source
from polykern.models._swapping import is_swapped, swap_forward

RULES = (
    rotation.RULE,
    attention.RULE,
    convolution.RULE,
    delta_rule.RULE,
    *rwkv.RULES,
    residuals.RULE,
    packing.RULE,
    loss.RULE,
)


def swap_functions(model: Any, report: Report) -> None:
    models = {name: x for name, x in model.named_modules() if isinstance(x, PreTrainedModel)}
    delta_rule.mark_gates(model, report)
    for name, layer in model.named_modules():
        parents = [model, *(x for path, x in models.items() if name.startswith(f"{path}."))]
        chosen: list[str] = []
        for rule in () if is_swapped(layer) else RULES:
            if not rule.concerns(layer):
                continue
            missing = None if has_source(type(layer).forward) else "its source can't be read"
            if reason := missing or rule.why_not(layer, parents):
                report._skip(name, f"{rule.operator}: {reason}")
            else:
                chosen.append(rule.operator)
        if chosen:
            swap_forward(report, name, layer, ", ".join(chosen), _forward_for, tuple(chosen))


def _forward_for(base: Any, operators: tuple[str, ...] = ("rope", "wkv", "kda")) -> Any:
    source = Source(base.forward)
    for rule in RULES:
        if rule.operator in operators:
            rule.rewrite(source)
    return source.function()
