"""What one of transformers' attention functions computes, found by reading it and by trying it."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from polykern.models._probing import attempt, probing, sample
from polykern.models._swapping import names_in_forward, own_forward

Function = Callable[..., Any]


class Meaning(NamedTuple):
    """It is `softmax(scaling * q k^T + mask) v`, and besides:"""

    # It is causal without a mask, takes boolean masks, returns no weights, and drops in any mode.
    is_sdpa: bool
    has_softcap: bool
    has_sinks: bool  # It reads them from the layer.
    has_bias: bool  # It adds `position_bias` to the scores.
    # Keywords that change its result in ways that we don't know. It ignores all others.
    unknown_keywords: tuple[str, ...]


def eager_functions(cls: Any) -> list[Function]:
    """Those that a layer's forward names."""
    scope, names = own_forward(cls).__globals__, names_in_forward(cls)
    return [scope[name] for name in names if "eager" in name and callable(scope.get(name))]


@torch.compiler.assume_constant_result
def meaning_of(function: Function) -> Meaning | None:
    return _meaning_of(function)


@cache
def _meaning_of(function: Function) -> Meaning | None:
    if not inspect.isfunction(function) or (keywords := _keywords_read(function)) is None:
        return None
    is_sdpa = function is sdpa_attention_forward
    has_softcap, has_bias = (
        name in inspect.signature(function).parameters for name in ("softcap", "position_bias")
    )
    known = {"dropout", "scaling", *["is_causal"] * is_sdpa}
    unknown = keywords - known - {*["softcap"] * has_softcap, *["position_bias"] * has_bias}
    has_sinks = "sinks" in function.__code__.co_names
    meaning = Meaning(is_sdpa, has_softcap, has_sinks, has_bias, (*unknown,))
    with probing():
        return meaning if _passes_probe(function, meaning) else None


def _keywords_read(function: Any) -> set[str] | None:
    """None if it does more with its `**kwargs` than look names up."""
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[5:]
    names = {x.name for x in parameters if x.kind is not x.VAR_KEYWORD}
    rest = {x.name for x in parameters} - names
    code = function.__code__
    if rest & set(code.co_cellvars) or hasattr(function, "__wrapped__"):
        return None
    steps = list(dis.get_instructions(function))
    for i, step in enumerate(steps):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and rest & set(loaded):
            method, key = steps[i + 1].argval, steps[i + 2].argval
            if method not in ("get", "pop") or not isinstance(key, str):
                return None
            names.add(key)
    return names


class _Layer:
    """Has only what we know the meaning of, and notes when anything else is asked for."""

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes, asked_for_more=False)

    def __getattr__(self, name: str) -> Any:
        self.asked_for_more = True
        raise AttributeError(name)


def _passes_probe(function: Any, meaning: Meaning) -> bool:
    code = function.__code__
    groups = 2 if "num_key_value_groups" in (*code.co_names, *code.co_consts) else 1
    shapes = (2, 4, 3, 8), *[(2, 4 // groups, 5, 8)] * 2, (2, 1, 3, 5), (4,), (1, 4, 3, 5)
    q, k, v, mask, sinks, bias = (sample(*shape) for shape in shapes)
    scores = 0.7 * q @ k.repeat_interleave(groups, 1).mT
    scores = (1.5 * torch.tanh(scores / 1.5) if meaning.has_softcap else scores) + mask
    scores = scores + meaning.has_bias * bias
    total = scores.exp().sum(-1, keepdim=True) + meaning.has_sinks * sinks.exp()[:, None, None]
    expected = (scores.exp() / total @ v.repeat_interleave(groups, 1)).transpose(1, 2)

    layer = _Layer(
        num_key_value_groups=groups,
        head_dim=8,
        training=False,
        **{"sinks": sinks} if meaning.has_sinks else {},
        **{"is_causal": True} if meaning.is_sdpa else {},
    )
    options: dict[str, Any] = {"softcap": 1.5} if meaning.has_softcap else {}
    options |= {"position_bias": bias} if meaning.has_bias else {}
    result = attempt(function, layer, q, k, v, mask, scaling=0.7, dropout=0.0, **options)
    if not isinstance(result, tuple) or len(result) != 2 or layer.asked_for_more:
        return False
    return bool(result[0].shape == expected.shape and (result[0] - expected).abs().max() < 0.02)
