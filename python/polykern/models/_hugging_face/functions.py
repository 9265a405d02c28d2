"""Stand-ins for the functions that transformers' layers call by a global name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._report import Report
from polykern.models._swapping import is_swapped, names_in_forward, swap_forward, with_globals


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


class _StandIn(NamedTuple):
    operator: str
    function: Callable[..., Any]
    # Other models have functions of the same name that compute something else.
    models: tuple[str, ...]


_ROTATE_HALVES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_STAND_INS = {
    "apply_rotary_pos_emb": _StandIn("rope", _rope, _ROTATE_HALVES),
    "rwkv_linear_attention": _StandIn("wkv", _wkv, ("rwkv",)),
    "chunk_kimi_delta_attention": _StandIn("kda", _kda, ("kimi_linear",)),
    "recurrent_kimi_delta_attention": _StandIn("kda", _kda, ("kimi_linear",)),
}


def swap_functions(model: Any, report: Report) -> None:
    for name, module in model.named_modules():
        called = [_STAND_INS[x] for x in names_in_forward(module) if x in _STAND_INS]
        if not called:
            continue
        operator, _, models = called[0]
        source = type(module).forward.__module__
        if is_swapped(module):
            report._skip(name, f"{operator}: it is accelerated already")
        elif source not in [f"transformers.models.{x}.modeling_{x}" for x in models]:
            report._skip(name, f"{operator}: that of {source} may differ from ours")
        elif operator == "kda" and module.head_dim > 256:
            report._skip(name, "kda: its heads have over 256 channels")
        else:
            swap_forward(report, name, module, operator, _forward_for)


def _forward_for(base: Any) -> Any:
    return with_globals(base.forward, **{name: x.function for name, x in _STAND_INS.items()})
