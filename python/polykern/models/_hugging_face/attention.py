"""Our attention in place of transformers' "sdpa" and "eager" functions.

The configuration keeps its name, so the model makes the masks and takes the branches that it did
before. Only the call is ours, and only where it is known to mean the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face import continuous_batching
from polykern.models._hugging_face.hooks import any_user_hook
from polykern.models._hugging_face.masks import pattern_of
from polykern.models._hugging_face.meaning import Function, Meaning, eager_functions, meaning_of
from polykern.models._hugging_face.projections import fuse_projections
from polykern.models._hugging_face.rule import Rule
from polykern.models._rewriting import Source
from polykern.models._swapping import names_in_forward, own_forward
from polykern.torch._private import built_in_functions

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# What we stand in for, and our own name for each.
BY_NAME = {"sdpa": "polykern", "eager": "polykern_eager"}
_HEAD_SIZES = ("head_dim", "attention_head_size", "qk_head_dim", "v_head_dim")
_WIDE = "its heads have over 256 channels"
_WEIGHTS = "its attention weights may be asked for"

# From a mask and the keys, the bounds of those that each row sees, and whether they say all.
Bounds = Callable[[Tensor, Tensor], tuple[Tensor, bool]]
_bounds: ContextVar[Bounds | None] = ContextVar("polykern_key_bounds", default=None)


@contextmanager
def bounding_keys(bounds: Bounds) -> Iterator[None]:
    """For a step on a cache with room to spare, so that the kernel reads only what is in use."""
    token = _bounds.set(bounds)
    try:
        yield
    finally:
        _bounds.reset(token)


def _why_not(layer: Any, models: list[Any]) -> str | None:
    """What can be told before a call. The layer is part of each of `models`."""
    name = getattr(getattr(layer, "config", None), "_attn_implementation", None) or "eager"
    if name in BY_NAME.values():
        return "it is accelerated already"
    if name not in BY_NAME:
        return f'it is set to "{name}", and we stand in for "sdpa" and "eager"'
    interface = own_forward(type(layer)).__globals__[INTERFACE]
    functions = eager_functions(type(layer)) if name == "eager" else [interface[name]]
    if not functions or not all(map(meaning_of, functions)):
        return f'its "{name}" function is not one that we know'
    if any(isinstance(size := getattr(layer, x, 0), int) and size > 256 for x in _HEAD_SIZES):
        return _WIDE
    # These take the weights from every call, and do not say when they will use them.
    if name == "eager" and any("attentions" in v for x in models for v in _variables(x)):
        return _WEIGHTS
    return None


def _variables(module: Any) -> tuple[str, ...]:
    code = getattr(own_forward(type(module)), "__code__", None)
    return code.co_varnames if code else ()


class Interface:
    """Stands in for transformers' `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def get_interface(self, name: str, default: Function) -> Function:
        return partial(_attend_or_decline, name, self._theirs.get_interface(name, default))

    def __getitem__(self, name: str) -> Function:
        return partial(_attend_or_decline, name, self._theirs[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


def _rewrite(source: Source) -> None:
    source.stand_in(INTERFACE, Interface(getattr(source.module, INTERFACE)))
    fuse_projections(source)


RULE = Rule(
    "attention", lambda layer: INTERFACE in names_in_forward(type(layer)), _why_not, _rewrite
)


def _attend_or_decline(
    name: str | None, own: Function, layer: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    if name in BY_NAME.values():
        return own(layer, *arguments, **keywords)
    if "write_index" in keywords and len(arguments) >= 3:
        q, k, v = arguments[:3]
        if continuous_batching.serves(name, layer, q, v, keywords):
            return continuous_batching.attend(layer, q, k, v, keywords), None
    meaning = meaning_of(own) if name in (None, *BY_NAME) else None
    names = ("query", "key", "value", "attention_mask")
    reason = "its attention function is not one that we know"
    if meaning is not None and len(arguments) <= len(names):
        q, k, v, mask = list(arguments) + [keywords.get(x) for x in names[len(arguments) :]]
        call = (meaning, layer, q, k, v, mask, keywords)
        found = why_not_call(*call) or _why_needed(meaning, layer, keywords)
        if not (found := found or _why_slower(meaning, layer, q, k, mask, keywords)):
            return attend(*call), None
        reason = found
    decline(layer, "attention", reason)
    return own(layer, *arguments, **keywords)


def _why_needed(meaning: Meaning, layer: Any, keywords: dict[str, Any]) -> str | None:
    """Something may count on the layer's own function for more than its result."""
    if meaning.is_sdpa:
        # As context parallelism does.
        own = torch.nn.functional.scaled_dot_product_attention
        is_patched = own is not built_in_functions.scaled_dot_product_attention
        return "torch's scaled_dot_product_attention has been replaced" if is_patched else None
    compiling = torch.compiler.is_dynamo_compiling()
    collected = _active_collector.global_var if compiling else _active_collector.get()
    if keywords.get("output_attentions") or any("attentions" in name for name in collected or ()):
        return _WEIGHTS
    if any_user_hook(layer._forward_hooks.values()):
        return "a hook may read its attention weights"
    return None


def _why_slower(
    meaning: Meaning, layer: Any, q: Tensor, k: Tensor, mask: Any, keywords: dict[str, Any]
) -> str | None:
    """Swin's windows fill little of the tiles of our backward pass, and ViT's images those of the
    forward one."""
    is_narrow = q.element_size() == 2 or torch.is_autocast_enabled("cuda")
    if not (meaning.is_sdpa and q.is_cuda and is_narrow):
        return None
    added = [x for x in (mask, _bias_in(meaning, keywords)) if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in added) and k.shape[2] <= 64:
        return "sdpa learns a bias over 64 keys or fewer faster"
    is_plain = not (added or keywords.get("dropout") or _is_causal(layer, keywords))
    if is_plain and not q.requires_grad and q.shape[3] <= 64 and q.shape[2] == k.shape[2] <= 512:
        return "without gradients, sdpa is faster on up to 512 unmasked tokens with small heads"
    return None


def _is_causal(layer: Any, keywords: dict[str, Any]) -> Any:
    causal = keywords.get("is_causal")
    return getattr(layer, "is_causal", True) if causal is None else causal


def why_not_call(
    meaning: Meaning,
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    keywords: dict[str, Any],
) -> str | None:
    for name in meaning.unknown_keywords:
        if keywords.get(name) is not None and keywords[name] is not False:
            return f"it is given {name}"
    scaling, dropout = keywords.get("scaling"), keywords.get("dropout", 0.0)
    if torch.is_tensor(scaling) or not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        return "its scaling is a tensor, or its dropout is not below 1"
    if reason := why_not_now(q, k, v, layer.sinks if meaning.has_sinks else None):
        return reason
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or k.shape[:3] != v.shape[:3]
        or q.shape[0] != k.shape[0]
    ):
        return "it broadcasts its queries, keys or values"
    if q.shape[1] % max(k.shape[1], 1):
        return "it broadcasts its queries' heads"
    if max(q.shape[3], v.shape[3]) > 256:
        return _WIDE
    if not q.dtype == k.dtype == v.dtype and not torch.is_autocast_enabled(q.device.type):
        return "its queries, keys and values differ in dtype"
    if scaling is None and not meaning.is_sdpa and getattr(layer, "head_dim", None) != q.shape[3]:
        return "it is given no scaling"
    if (bias := _bias_in(meaning, keywords)) is not None:
        if reason := _why_not_mask(meaning, bias, (*q.shape[:3], k.shape[2])):
            return reason.replace("mask", "position_bias")
        if not bias.is_floating_point():
            return "its position_bias is not floating"
    return None if mask is None else _why_not_mask(meaning, mask, (*q.shape[:3], k.shape[2]))


def _bias_in(meaning: Meaning, keywords: dict[str, Any]) -> Any:
    return keywords.get("position_bias") if meaning.has_bias else None


def _with_bias(mask: Tensor, bias: Tensor, like: Tensor) -> Tensor:
    """As transformers joins them."""
    if mask.dtype != torch.bool:
        return bias + mask
    return torch.where(mask, bias, max(torch.finfo(x.dtype).min for x in (like, bias)))


def _why_not_mask(meaning: Meaning, mask: Any, scores: tuple[int, ...]) -> str | None:
    if not torch.is_tensor(mask) or not 0 < mask.ndim <= 4:
        return "its mask is not a tensor of one to four axes"
    if any(
        size != 1 and size != full
        for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        return "its mask does not broadcast to its scores"
    return None if mask.dtype == torch.bool and meaning.is_sdpa else why_not_now(mask)


def attend(
    meaning: Meaning,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keywords: dict[str, Any],
    packing: dict[str, Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes `[B,H,S,D]` tensors, and returns `[B,Sq,H,Dv]`."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    rows, queries, heads, _ = q.shape
    options: dict[str, Any] = {"mask": mask}
    sinks = layer.sinks if meaning.has_sinks else sinks
    bounds = None if torch.compiler.is_compiling() else _bounds.get()
    pattern = None if mask is None or bounds else pattern_of(mask, rows, queries, k.shape[1], layer)
    bias = _bias_in(meaning, keywords)
    if bias is not None and mask is not None:
        # Without the mask, the bias need not be copied for each row.
        if pattern and (pattern.has_blind_queries or "cu_seqlens_q" in pattern.options):
            pattern = None
        options = {"mask": None if pattern else _with_bias(mask, bias, key)}
    averaging = pattern.averaging if pattern and sinks is None else None
    if averaging is not None and (q.requires_grad or k.requires_grad):
        pattern = averaging = None  # Such rows pass gradients to their scores, unlike a mean.
    if mask is None:
        causal = _is_causal(layer, keywords)
        # The prefill of a static cache has no mask, and its queries start at key 0.
        options = {"causal": bool(meaning.is_sdpa and causal and queries > 1), "align": "top_left"}
        options |= packing or {}
    elif pattern:
        options = pattern.options
        if pattern.keys < k.shape[1]:
            k, v = k[:, : pattern.keys], v[:, : pattern.keys]
    if bias is not None and (pattern or mask is None):
        options = options | {"mask": bias[..., : k.shape[1]]}
    if bounds and mask is not None and (mask.ndim, mask.shape[-1]) == (4, k.shape[1]):
        options["valid"], says_all = bounds(mask, key)
        options["mask"] = bias if says_all else options["mask"]
    if "cu_seqlens_q" in options:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))

    scoring: dict[str, Any] = {
        "scale": keywords.get("scaling"),
        "softcap": (keywords.get("softcap") or 0.0) if meaning.has_softcap else 0.0,
        "dropout": keywords.get("dropout", 0.0) if meaning.is_sdpa or layer.training else 0.0,
    }
    sinks = None if sinks is None else sinks.flatten()
    out = pk.attention(q, k, v, sinks=sinks, **scoring, **options)
    if averaging is not None:
        mean = value.mean(2).repeat_interleave(heads // value.shape[1], 1).to(out.dtype)
        out = torch.where(averaging[:, :, None, None], mean[:, None], out)
    return out.view(rows, queries, *out.shape[-2:])
