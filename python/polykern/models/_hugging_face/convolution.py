"""The short convolution of hybrid and state-space models."""

from __future__ import annotations

import ast
import re
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.documents import documents_for
from polykern.models._hugging_face.rule import (
    Rule,
    functions_in,
    functions_of,
    module_of,
    torch_function,
    why_replaced,
)
from polykern.models._probing import agrees, attempt, probing, sample
from polykern.models._rewriting import Source, expression, has_source

# The first may call the other two, and also sees to the cache.
_WITH_CACHE, _PREFILL, _UPDATE = "causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update"
_FUNCTIONS = f"^({_WITH_CACHE}|{_PREFILL}|{_UPDATE})$"
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


def _prefill(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    """Its input and result are `[B,C,T]`."""
    x, activation = hidden_states.mT, _ACTIVATIONS[activation]
    if (documents := documents_for(keywords, x, x.shape[1])) is None:
        return pk.causal_conv1d(x, weight, bias, activation=activation).y.mT
    offsets = documents.offsets_for(x.shape[1]).to(x.device)
    y, _ = pk.causal_conv1d(
        x.flatten(0, 1), weight, bias, activation=activation, cu_seqlens=offsets
    )
    return y.view(x.shape).mT


def _update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    x, tensors = hidden_states, (hidden_states, conv_state, weight, bias)
    has_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if has_grad or x.dtype != conv_state.dtype or conv_state.shape[2] < weight.shape[1] - 1:
        joined = torch.cat([conv_state, x], 2)
        conv_state.copy_(joined[:, :, x.shape[2] :])
        return _prefill(joined, weight, bias, activation)[:, :, -x.shape[2] :].to(x.dtype)
    return pk.causal_conv1d_decode(
        x.mT, weight, conv_state.mT, bias, activation=_ACTIVATIONS[activation]
    ).mT


def _why_not_call(
    has_state: bool, hidden_states: Tensor, *arguments: Any, **keywords: Any
) -> str | None:
    given = (
        dict(zip(("weight", "bias", "activation", "dilation"), arguments[has_state:], strict=False))
        | keywords
    )
    if (
        given.get("activation") not in _ACTIVATIONS
        or given.get("dilation", 1) != 1
        or len(arguments) > 3 + has_state
    ):
        return "it has a dilation, or an activation other than SiLU"
    if given["weight"].shape[-1] > 8:
        return "it is over 8 steps wide"
    return why_not_now(hidden_states, given["weight"])


def _convolve(
    module: ModuleType, name: str, layer: Any, /, *arguments: Any, **keywords: Any
) -> Tensor:
    if reason := why_replaced(module, name) or _why_not_call(
        name == _UPDATE, *arguments, **keywords
    ):
        decline(layer, "causal_conv1d", reason)
        return getattr(module, name)(*arguments, **keywords)
    return (_update if name == _UPDATE else _prefill)(*arguments, **keywords)


def _with_cache(
    module: ModuleType, ours: Any, layer: Any, /, *arguments: Any, **keywords: Any
) -> Tensor:
    if reason := why_replaced(module, _WITH_CACHE):
        decline(layer, "causal_conv1d", reason)
        return getattr(module, _WITH_CACHE)(*arguments, **keywords)
    return ours(layer, *arguments, **keywords)


@cache
def _passes_probe(function: Any, has_state: bool) -> bool:
    stand_in: Any = _update if has_state else _prefill
    with probing():
        for length, activation in ((1, "silu"), (7, None)):
            x, weight, bias, state = sample(2, 3, length), sample(3, 4), sample(3), sample(2, 3, 4)
            theirs, ours = ([state.clone()] * has_state for _ in range(2))
            got = attempt(function, x, *theirs, weight, bias, activation)
            expected = stand_in(x, *ours, weight, bias, activation)
            if not agrees(got, expected, 1e-3) or not all(map(agrees, theirs, ours)):
                return False
    return True


def _why_not(layer: Any, _: list[Any]) -> str | None:
    module, names = module_of(layer), functions_of(layer, _FUNCTIONS)
    if _WITH_CACHE in names and not has_source(torch_function(module, _WITH_CACHE)):
        return f"the source of {_WITH_CACHE} can't be read"
    for name in [x for x in (_PREFILL, _UPDATE) if hasattr(module, x)]:
        if reason := why_replaced(module, name):
            return str(reason)
        if not _passes_probe(torch_function(module, name), name == _UPDATE):
            return f"its {name} computes something else than ours"
    return None


def _last_steps(x: Tensor, count: int) -> Tensor:
    """Even a slice of everything has its gradient copied, and in the wrong layout."""
    return x if x.shape[2] == count else x[:, :, -count:]


def _rewrite(source: Source) -> None:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Assign) and (
            found := re.fullmatch(r"(\w+)\[:, :, -(\w+):\]", ast.unparse(node.value))
        ):
            node.value = expression(
                f"{source.use('last_steps', _last_steps)}({found[1]}, {found[2]})"
            )
    for name in functions_in(source, _FUNCTIONS):
        if name != _WITH_CACHE:
            source.redirect(name, partial(_convolve, source.module, name))
            continue
        inner = Source(torch_function(source.module, name))
        inner.tree.args.args.insert(0, ast.arg("layer"))
        _rewrite(inner)
        source.redirect(name, partial(_with_cache, source.module, inner.function()))


RULE = Rule(
    "causal_conv1d", lambda layer: bool(functions_of(layer, _FUNCTIONS)), _why_not, _rewrite
)
