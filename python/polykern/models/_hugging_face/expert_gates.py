"""Finds the options with which `moe_experts` computes a layer's own gate."""

from __future__ import annotations

from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import activations

import polykern as pk
from polykern.models._probing import agrees, attempt, probing, sample
from polykern.models._swapping import is_watched

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    torch.nn.ReLU: "relu",
}
# The settings that a gate may read, with the numbers that the probe gives them.
_LIMITS, _ALPHAS = {"limit": 1.3, "swiglu_limit": 0.9}, {"alpha": 1.7, "swiglu_alpha": 0.6}


class _Form(NamedTuple):
    """A gate's formula. `alpha` and `limit` name the layer's attributes, if it reads any."""

    calls_act_fn: bool
    interleaved: bool
    up_offset: float
    alpha: str | None
    limit: str | None

    def options(self, layer: Any, activation: str) -> dict[str, Any]:
        return {
            "activation": activation if self.calls_act_fn else "silu",
            "interleaved": self.interleaved,
            "up_offset": self.up_offset,
            "alpha": getattr(layer, self.alpha) if self.alpha else 1.0,
            "limit": getattr(layer, self.limit) if self.limit else None,
        }


def gate_options(layer: Any) -> dict[str, Any] | None:
    """None if the layer's gate is not one of ours, or something would miss its calls."""
    is_own = "_apply_gate" not in layer.__dict__
    if not (found := is_own and getattr(layer, "has_gate", True) and _form_of(type(layer))):
        return None
    form, act_fn = _Form(*found), getattr(layer, "act_fn", None)
    if form.calls_act_fn and (type(act_fn) not in _ACTIVATIONS or is_watched(act_fn)):
        return None
    options = form.options(layer, _ACTIVATIONS.get(type(act_fn), "silu"))
    numbers = [options["alpha"]] + ([] if options["limit"] is None else [options["limit"]])
    return options if all([isinstance(x, (int, float)) and x > 0 for x in numbers]) else None


def is_plain_glu(options: dict[str, Any]) -> bool:
    is_shifted = options["interleaved"] or options["up_offset"] or options["alpha"] != 1
    return not is_shifted and options["limit"] is None


@torch.compiler.assume_constant_result
def _form_of(cls: Any) -> tuple[Any, ...] | None:
    return _recognise(cls._apply_gate)


@cache
def _recognise(apply_gate: Any) -> tuple[Any, ...] | None:
    """Identity matrices make the whole expert compute its gate alone."""
    layer = SimpleNamespace(act_fn=torch.nn.functional.gelu, **_LIMITS, **_ALPHAS)
    with probing():
        # Some are large, so that a limit of the gate's own shows.
        both = sample(16, 16) * torch.logspace(0, 3, 16, dtype=torch.float32)[:, None]
        got, identity = attempt(apply_gate, layer, both.clone()), torch.eye(16).float()[None]
        routing = torch.zeros(16, 1, dtype=torch.int32), torch.ones(16, 1)
        flags = (True, False), (False, True), (0.0, 1.0)
        for form in map(_Form._make, product(*flags, (None, *_ALPHAS), (None, *_LIMITS))):
            options = form.options(layer, "gelu")
            ours = pk.moe_experts(both, *routing, identity, identity[..., :8], **options)
            if agrees(got, ours[:, :8]):
                return tuple(form)
    return None
