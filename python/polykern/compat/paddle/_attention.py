from __future__ import annotations

import os
from typing import Any

from polykern._arguments import check_scalars, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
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
    find_shim(function, "qkv", qkv)
    if len(qkv.shape) != 5 or qkv.shape[2] < 3:
        raise wrong_shape(function, "qkv", "[B,S,G+2,Hk,D]", qkv)
    rows, length, slices, key_heads, size = qkv.shape
    query = qkv[:, :, :-2].reshape([rows, length, (slices - 2) * key_heads, size])
    options = (dropout, causal, return_softmax, fixed_seed_offset, rng_name, training)
    return _attend(function, query, qkv[:, :, -2], qkv[:, :, -1], options)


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
    return attention(
        q, k, v, causal=causal, align=align, dropout=dropout, seed=seed, **others
    ), None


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
