from __future__ import annotations

import os
from typing import Any

from polykern._arguments import check_scalars, check_size, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
from polykern.compat.paddle._flags import is_set
from polykern.ops.attention import attention

_VERSION_FLAG = "FLAGS_flash_attn_version"


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Tensor, None]:
    """Returns `(out, None)`. As in Paddle, `causal` is aligned to the top left."""
    options = (dropout, causal, return_softmax, fixed_seed_offset, rng_name, training)
    return _attend("flash_attention", query, key, value, options, scale=softmax_scale)


def flash_attn_qkvpacked(
    qkv: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, None]:
    """`flash_attention` on `[B,S,G+2,Hk,D]`, whose last two slices are k and v."""
    function = "flash_attn_qkvpacked"
    options = (dropout, causal, return_softmax, fixed_seed_offset, rng_name, training)
    return _attend(function, *_unpack(function, qkv, "[B,S,G+2,Hk,D]"), options)


def flash_attn_unpadded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, None]:
    """`flash_attention` on packed sequences."""
    options = (dropout, causal, return_softmax, fixed_seed_offset, rng_name, training)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _attend("flash_attn_unpadded", query, key, value, options, scale=scale, **packing)


def flash_attn_varlen_qkvpacked(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    varlen_padded: bool = True,
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, None]:
    """`flash_attn_unpadded` on `[total,G+2,Hk,D]`, whose last two slices are k and v.

    With `varlen_padded`, sequence n starts at row `n * max_seqlen`, and the offsets give only its
    length. The padding is zero in the result.
    """
    function = "flash_attn_varlen_qkvpacked"
    tensors = _unpack(function, qkv, "[total,G+2,Hk,D]")
    check_scalars(function, varlen_padded=varlen_padded)
    if varlen_padded:
        # Padding becomes sequences of queries without keys, and of keys without queries.
        cu_seqlens_q = _with_padding(function, "q", cu_seqlens_q, max_seqlen_q)
        cu_seqlens_k = _with_padding(function, "k", cu_seqlens_k, max_seqlen_k)
    options = (dropout, causal, return_softmax, fixed_seed_offset, rng_name, training)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _attend(function, *tensors, options, scale=scale, **packing)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """On `[B,S,H,D]` or `[S,H,D]`. As in Paddle, `is_causal` overrides `attn_mask`."""
    function = "scaled_dot_product_attention"
    check_scalars(function, is_causal=is_causal, enable_gqa=enable_gqa, backend=backend)
    for argument, tensor in (("query", query), ("key", key), ("value", value)):
        find_shim(function, argument, tensor)
        if len(tensor.shape) not in (3, 4) or len(tensor.shape) != len(query.shape):
            raise wrong_shape(function, argument, "[B,S,H,D] or [S,H,D], all alike", tensor)
    if not enable_gqa and key.shape[-2] != query.shape[-2]:
        raise wrong_shape(function, "key", "[B,S,H,D], with query's H unless enable_gqa", key)
    if len(getattr(attn_mask, "shape", ())) == 3:  # It is [B,Sq,Sk].
        attn_mask = attn_mask[:, None]  # type: ignore[index]
    batched = len(query.shape) == 4
    q, k, v = (x if batched else x[None] for x in (query, key, value))
    options = (dropout_p, is_causal, False, None, "", training)
    out, _ = _attend(function, q, k, v, options, scale=scale, mask=None if is_causal else attn_mask)
    return out if batched else out[0]


def _unpack(function: str, qkv: Tensor, shape: str) -> tuple[Tensor, Tensor, Tensor]:
    shim, axis = find_shim(function, "qkv", qkv), shape.count(",") - 2
    if len(qkv.shape) != axis + 3 or qkv.shape[axis] < 3:
        raise wrong_shape(function, "qkv", shape, qkv)
    query = shim.flatten(qkv[..., :-2, :, :], axis, axis + 1)
    return query, qkv[..., -2, :, :], qkv[..., -1, :, :]


def _with_padding(function: str, side: str, offsets: Tensor, most: int) -> Tensor:
    """Three offsets for each padded sequence: its start, its end, and its padding's end for q."""
    shim = find_shim(function, f"cu_seqlens_{side}", offsets)
    if len(offsets.shape) != 1 or 0 <= offsets.shape[0] < 2:
        raise wrong_shape(function, f"cu_seqlens_{side}", "[N+1], with N at least 1", offsets)
    if shim.dtype(offsets) not in ("int32", "int64"):
        raise TypeError(
            f"{function}: cu_seqlens_{side} must be int32 or int64, got {shim.dtype(offsets)}"
        )
    check_size(function, f"max_seqlen_{side}", most, 0, 2**31 - 1)
    lengths = shim.cast(offsets[1:] - offsets[:-1], "int64")
    starts = (shim.library.ones_like(lengths).cumsum(0) - 1) * most
    ends = starts + lengths
    bounds = shim.library.stack([starts, ends, starts + most if side == "q" else ends], 1)
    return shim.flatten(bounds, 0, 1)


def _attend(
    function: str, q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], **others: Any
) -> tuple[Tensor, None]:
    dropout, causal, return_softmax, fixed_seed_offset, rng_name, training = options
    check_scalars(
        function,
        dropout=dropout,
        return_softmax=return_softmax,
        rng_name=rng_name,
        training=training,
    )
    if return_softmax:
        raise NotImplementedError(f"{function}: return_softmax is not supported")
    dropout = dropout if training else 0.0
    if rng_name and dropout:
        raise NotImplementedError(f"{function}: rng_name is not supported")
    seed = None if fixed_seed_offset is None else _seed(function, fixed_seed_offset, q)
    align = "bottom_right" if os.environ.get(_VERSION_FLAG) == "3" else "top_left"
    others |= {"seed": seed, "deterministic": is_set("FLAGS_cudnn_deterministic")}
    return attention(q, k, v, causal=causal, align=align, dropout=dropout, **others), None


def _seed(function: str, pair: Tensor, q: Tensor) -> Tensor | int:
    shim = find_shim(function, "fixed_seed_offset", pair)
    if shim.dtype(pair) != "int64":
        raise TypeError(f"{function}: fixed_seed_offset must be int64, got {shim.dtype(pair)}")
    if list(pair.shape) != [2]:
        raise wrong_shape(function, "fixed_seed_offset", "[2]", pair)
    seed = pair[:1] + pair[1:] * 2**32
    # Paddle keeps the pair on the host, also beside tensors on a GPU.
    devices = {str(x.place if hasattr(x, "place") else getattr(x, "device", "")) for x in (pair, q)}
    return seed if len(devices) == 1 else int(shim.to_host(seed)[0])
