"""Stand-ins for the functions that transformers' layers call by a global name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face import attention
from polykern.models._report import Report
from polykern.models._swapping import (
    is_swapped,
    names_in_forward,
    own_forward,
    swap_forward,
    with_globals,
)
from polykern.torch._private import BatchNorm


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = pk.rope(q.transpose(1, 2), k.transpose(1, 2), cos=cos, sin=sin)
    return q.transpose(1, 2), k.transpose(1, 2)


def _wkv(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, ...] | None = None,
    return_state: bool = False,
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    dtype = torch.promote_types(key.dtype, torch.float32)
    before = None if state is None else torch.stack(state, 1).to(dtype)
    y, after = pk.wkv(time_decay, time_first, key, value, before)
    return y, after.unbind(1) if return_state or state is not None else None


def _kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    if initial_state is not None:
        initial_state = initial_state.to(torch.promote_types(query.dtype, torch.float32))
    return pk.kda(
        query,
        key,
        value,
        g,
        beta,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )


def _why_not_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return "its angles are learnt, and our tables have no gradient"
    if cos.ndim != 3 or cos.shape[1:] != q.shape[2:] or cos.shape[0] not in (1, q.shape[0]):
        return "its tables are not [B,S,D]"
    if not q.dtype == k.dtype == cos.dtype and not torch.is_autocast_enabled(q.device.type):
        return "its queries, keys and tables differ in dtype"
    return why_not_now(q, k, cos, sin)


def _why_not_recurrence(*arguments: Tensor, **_: Any) -> str | None:
    return why_not_now(*arguments[:3])


class _StandIn(NamedTuple):
    operator: str
    function: Callable[..., Any]
    why_not: Callable[..., str | None]
    # Other models have functions of the same name that compute something else.
    models: tuple[str, ...]


_ROTATE_HALVES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_KDA = _StandIn("kda", _kda, _why_not_recurrence, ("kimi_linear",))
_STAND_INS = {
    "apply_rotary_pos_emb": _StandIn("rope", _rope, _why_not_rope, _ROTATE_HALVES),
    "rwkv_linear_attention": _StandIn("wkv", _wkv, _why_not_recurrence, ("rwkv",)),
    "chunk_kimi_delta_attention": _KDA,
    "recurrent_kimi_delta_attention": _KDA,
}


def swap_functions(model: Any, report: Report) -> None:
    models = {name: x for name, x in model.named_modules() if isinstance(x, PreTrainedModel)}
    for name, module in model.named_modules():
        if is_swapped(module) and not isinstance(module, BatchNorm):
            report._skip(name, "it is accelerated already")
            continue
        mentioned = names_in_forward(type(module))
        reasons: dict[str, str | None] = {}
        for function in _STAND_INS.keys() & mentioned:
            operator = _STAND_INS[function].operator
            reasons[operator] = reasons.get(operator) or _why_not(module, function)
        if attention.INTERFACE in mentioned:
            parents = [model, *(x for path, x in models.items() if name.startswith(f"{path}."))]
            reasons["attention"] = attention.why_not(module, parents)

        for operator, reason in reasons.items():
            if reason:
                report._skip(name, f"{operator}: {reason}")
        chosen = tuple(operator for operator, reason in reasons.items() if not reason)
        if chosen:
            swap_forward(report, name, module, ", ".join(chosen), _forward_for, chosen)


def _why_not(layer: Any, function: str) -> str | None:
    stand_in, forward = _STAND_INS[function], own_forward(type(layer))
    if forward.__module__ not in [f"transformers.models.{x}.modeling_{x}" for x in stand_in.models]:
        return f"that of {forward.__module__} may differ from ours"
    if stand_in.operator == "kda" and layer.head_dim > 256:
        return "its heads have over 256 channels"
    reason: str | None = _why_replaced(sys.modules[forward.__module__], function)
    return reason


@torch.compiler.assume_constant_result
def _why_replaced(source: ModuleType, name: str) -> str | None:
    """The `kernels` package wraps a function, and keeps its meaning."""
    home = getattr(getattr(source, name), "__module__", None) or ""
    is_theirs = home.startswith((source.__name__, "kernels."))
    return None if is_theirs else f"something else has replaced {name}"


def _forward_for(base: Any, operators: tuple[str, ...] = ("rope", "wkv", "kda")) -> Any:
    scope = own_forward(base).__globals__
    replaced: dict[str, object] = {
        name: partial(_run_or_decline, name, sys.modules[scope["__name__"]], base)
        for name, stand_in in _STAND_INS.items()
        if stand_in.operator in operators and name in scope
    }
    if "attention" in operators:
        replaced[attention.INTERFACE] = attention.Interface(scope[attention.INTERFACE])
    return with_globals(base.forward, **replaced)


def _run_or_decline(
    name: str, source: ModuleType, cls: type, /, *arguments: Any, **keywords: Any
) -> Any:
    stand_in = _STAND_INS[name]
    if reason := _why_replaced(source, name) or stand_in.why_not(*arguments, **keywords):
        decline(cls, stand_in.operator, reason)
        return getattr(source, name)(*arguments, **keywords)
    return stand_in.function(*arguments, **keywords)
