"""Drop-ins for the flash-attn package."""

from __future__ import annotations

import math
from typing import Any

from polykern._arguments import check_scalars as _check_scalars
from polykern._arguments import wrong_shape as _wrong_shape
from polykern._dispatch import find_shim as _find_shim
from polykern._dispatch import trace_whole
from polykern._operator import Tensor
from polykern._shim import Shim as _Shim
from polykern.ops import attention as _attention
from polykern.ops.rope import rope as _rope

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or `(out, lse, S_dmask)`. The last is empty, as upstream without dropout."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend("flash_attn_func", (q, k, v, None, None), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the three slices of a `[B,S,3,H,D]` tensor."""
    function = "flash_attn_qkvpacked_func"
    tensors = (*_unpack(function, "qkv", qkv, "[B,S,3,H,D]"), None, None)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(function, tensors, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v as the two slices of a `[B,S,2,Hk,D]` tensor."""
    function = "flash_attn_kvpacked_func"
    tensors = (q, *_unpack(function, "kv", kv, "[B,S,2,Hk,D]"), None, None)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(function, tensors, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences."""
    function = "flash_attn_varlen_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k)
    return _attend(function, tensors, options, return_attn_probs, block_table)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on the three slices of a `[total,3,H,D]` tensor."""
    function = "flash_attn_varlen_qkvpacked_func"
    _check_tensors(function, cu_seqlens=cu_seqlens)
    tensors = (*_unpack(function, "qkv", qkv, "[total,3,H,D]"), cu_seqlens, cu_seqlens)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(function, tensors, options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v as the two slices of a `[total,2,Hk,D]` tensor."""
    function = "flash_attn_varlen_kvpacked_func"
    tensors = (q, *_unpack(function, "kv", kv, "[total,2,Hk,D]"), cu_seqlens_q, cu_seqlens_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(function, tensors, options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place. Returns `out`, or `(out, lse)`."""
    function = "flash_attn_with_kvcache"
    _check_scalars(function, causal=causal, return_softmax_lse=return_softmax_lse)
    shim = _check_tensors(function, q=q, k_cache=k_cache, v_cache=v_cache)
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if len(tensor.shape) != 4:
            raise _wrong_shape(function, name, "[B,S,H,D]", tensor)
    rows, window = q.shape[0], _window(function, window_size)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError(f"{function}: cache_batch_idx must be None with a block_table")
        block_table = _per_row(function, "cache_batch_idx", cache_batch_idx, rows)[:, None]
    capacity = k_cache.shape[1]
    if block_table is not None:
        _check_tensors(function, q=q, block_table=block_table)
        capacity *= block_table.shape[-1]
    elif k_cache.shape[0] > rows:
        k_cache, v_cache = k_cache[:rows], v_cache[:rows]

    if cache_seqlens is None and k is not None:
        raise ValueError(f"{function}: cache_seqlens must be given with k, got None")
    if cache_seqlens is None or isinstance(cache_seqlens, int):
        length = capacity if cache_seqlens is None else cache_seqlens
        cache_seqlens = _filled(shim, (rows,), length, q)
    cache_seqlens = _per_row(function, "cache_seqlens", cache_seqlens, rows)
    valid = None
    if cache_leftpad is not None:
        valid = _filled(shim, (rows, 2), capacity, q)
        valid[:, 0] = shim.cast(_per_row(function, "cache_leftpad", cache_leftpad, rows), "int64")

    if rotary_cos is not None or rotary_sin is not None:
        _check_tensors(function, q=q, k=k, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        if k is None or len(k.shape) != 4 or k.shape[0] != rows:
            raise _wrong_shape(function, "k", f"[B,T,Hk,D], with B = {rows}", k)
        tables: dict[str, Any] = {
            "cos": rotary_cos,
            "sin": rotary_sin,
            "interleaved": rotary_interleaved,
        }
        tables["rotary_dim"] = 2 * tables["cos"].shape[-1]
        in_order = bool(causal) or any(side is not None and side >= 0 for side in window)
        q = _rope(q, positions=_positions(shim, cache_seqlens, q, in_order), **tables)
        k = _rope(k, positions=_positions(shim, cache_seqlens, k, True), **tables)

    inputs = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "cache_seqlens": cache_seqlens,
        "k": k,
        "v": v,
        "block_table": block_table,
        "valid": valid,
        "alibi_slopes": alibi_slopes,
    }
    # Upstream takes tensors that need gradients, and gives a result that has none.
    detached = {
        name: shim.detach(x) if isinstance(x, shim.tensor_types) else x
        for name, x in inputs.items()
    }
    op = _attention.DECODE_WITHOUT_APPEND if k is None else _attention.DECODE
    left, right = window
    out, lse = op.call(
        **detached,
        scale=softmax_scale,
        window_left=left,
        window_right=right,
        softcap=softcap,
        causal=causal,
    )
    return (out, _upstreams_lse(shim, lse)) if return_softmax_lse else out


def _attend(
    function: str,
    tensors: tuple[Tensor, ...],
    options: tuple[Any, ...],
    with_lse: bool,
    block_table: Tensor | None = None,
) -> Any:
    q, k, v, cu_seqlens_q, cu_seqlens_k = tensors
    dropout, scale, causal, window, softcap, alibi_slopes, deterministic = options
    _check_scalars(function, dropout_p=dropout, return_attn_probs=with_lse)
    if with_lse and dropout:
        raise NotImplementedError(f"{function}: return_attn_probs is not supported with dropout")
    out, lse = _attention.attention(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        window=_window(function, window),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        dropout=dropout,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        deterministic=deterministic,
        return_lse=True,
    )
    if not with_lse:
        return out
    shim = _find_shim(function, "q", out)
    return out, _upstreams_lse(shim, lse), shim.empty((0,), shim.dtype(out), out)


def _unpack(function: str, name: str, packed: Tensor, shape: str) -> list[Tensor]:
    """One slice for each letter of `name`."""
    _find_shim(function, name, packed)
    if len(packed.shape) != shape.count(",") + 1 or packed.shape[-3] != len(name):
        raise _wrong_shape(function, name, shape, packed)
    return [packed[..., index, :, :] for index in range(len(name))]


def _window(function: str, window_size: Any) -> tuple[int | None, int | None]:
    if list(getattr(window_size, "shape", ())) == [2]:
        window_size = window_size.tolist()
    return _attention.window_sides(function, window_size)


def _upstreams_lse(shim: _Shim, lse: Tensor) -> Tensor:
    """Rows without keys have +inf there."""
    return lse * (1 - 2 * shim.cast(lse == -math.inf, shim.dtype(lse)))


def _check_tensors(function: str, **tensors: Tensor) -> _Shim:
    shims = [_find_shim(function, name, tensor) for name, tensor in tensors.items()]
    for name, shim in zip(tensors, shims, strict=True):
        if shim is not shims[0]:
            raise TypeError(f"{function}: {name} must be {shims[0].kind} like q, got {shim.kind}")
    return shims[0]


def _per_row(function: str, name: str, indices: Tensor, rows: int) -> Tensor:
    dtype = _find_shim(function, name, indices).dtype(indices)
    if dtype not in ("int32", "int64"):
        raise TypeError(f"{function}: {name} must be int32 or int64, got {dtype}")
    if list(indices.shape) != [rows]:
        raise _wrong_shape(function, name, f"[B] = [{rows}]", indices)
    return indices


def _filled(shim: _Shim, shape: tuple[int, ...], value: int, beside: Tensor) -> Tensor:
    """Made on the device, so that a CUDA graph can capture it."""
    tensor = shim.empty(shape, "int64", beside)
    tensor[:] = value
    return tensor


def _positions(shim: _Shim, first: Tensor, tokens: Tensor, in_order: bool) -> Tensor:
    steps = _filled(shim, tuple(tokens.shape[:2]), int(in_order), tokens)
    return shim.cast(first, "int64")[:, None] + steps.cumsum(1) - steps


trace_whole(globals())
