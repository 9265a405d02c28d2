"""Drop-ins for the functions around flash-linear-attention's delta rules."""

from __future__ import annotations

import math
from typing import Any

import polykern as pk
from polykern._arguments import check_scalars, number_of, wrong_shape
from polykern._operator import Tensor
from polykern._shim import Shim
from polykern.compat._checks import check_floats, check_rank, silu_or_none

_GATES = ("swish", "silu", "sigmoid")


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(y, final_state)`. x is `[B,T,D]`, and a state is `[N,D,W]`."""
    function = "causal_conv1d"
    for name, value in (kwargs | {"cp_context": cp_context}).items():
        if value is not None:
            raise NotImplementedError(f"{function}: {name} is not supported")
    shim = check_floats(function, x=x, residual=residual, initial_state=initial_state)
    check_floats(function, weight=weight)
    check_scalars(function, output_final_state=output_final_state)
    check_rank(function, "x", x, "[B,T,D]")
    check_rank(function, "weight", weight, "[D,W]")
    width, state = weight.shape[1], None  # type: ignore[union-attr]
    if initial_state is not None:
        if len(initial_state.shape) != 3 or initial_state.shape[2] != width:
            raise wrong_shape(function, "initial_state", f"[N,D,{width}]", initial_state)
        state = shim.transposed(shim.cast(initial_state, shim.dtype(x)))
    if residual is not None and tuple(residual.shape) != tuple(x.shape):
        raise wrong_shape(function, "residual", str(list(x.shape)), residual)

    y, _ = pk.causal_conv1d(
        x,
        weight,
        bias,
        activation=silu_or_none(function, activation),
        initial_state=None if state is None else state[:, 1:],
        cu_seqlens=cu_seqlens,
    )
    y = y if residual is None else y + shim.cast(residual, shim.dtype(y))
    return y, _last_inputs(shim, x, state, cu_seqlens, width) if output_final_state else None


def _last_inputs(
    shim: Shim, x: Tensor, state: Tensor | None, offsets: Tensor | None, width: int
) -> Tensor:
    """fla's states hold one step more than ours."""
    library, (rows, length, channels) = shim.library, shim.sizes(x)
    offsets = shim.arange(rows + 1, x) * length if offsets is None else shim.cast(offsets, "int64")
    count = shim.sizes(offsets)[0] - 1
    if state is None:
        state = shim.zeros((count, width, channels), shim.dtype(x), x)
    if 0 not in x.shape and offsets.shape[0] != 1:
        places = offsets[1:, None] + (shim.arange(width, x) - width)
        firsts = shim.arange(count, x)[:, None] * width
        ages = (places - offsets[:-1, None] + width).clip(0, width - 1) + firsts
        recent = shim.flatten(x, 0, 1)[places.clip(0, rows * length - 1)]
        is_recent = (places >= offsets[:-1, None])[:, :, None]
        state = library.where(is_recent, recent, shim.flatten(state, 0, 1)[ages])
    return shim.transposed(state)


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    """Returns y, or with `prenorm` also what was normalised."""
    function = "rms_norm_gated"
    shim = check_floats(function, x=x, g=g, bias=bias, residual=residual)
    check_floats(function, g=g)
    check_scalars(function, prenorm=prenorm, residual_in_fp32=residual_in_fp32)
    number_of(function, "activation", activation, dict.fromkeys(_GATES, 0))
    if math.prod(g.shape) != math.prod(x.shape):
        raise wrong_shape(function, "g", str(list(x.shape)), g)
    if bias is not None and tuple(bias.shape) != tuple(x.shape)[-1:]:
        raise wrong_shape(function, "bias", str(list(x.shape)[-1:]), bias)

    dtype, activation = shim.dtype(x), activation.replace("swish", "silu")
    g = shim.cast(g, dtype).reshape(shim.sizes(x))
    result = pk.rms_norm(
        x,
        weight,
        eps=eps,
        residual=residual,
        gate=g if bias is None else None,
        gate_activation=activation,
    )
    y, total = (
        (result, shim.cast(x, "float32") if residual_in_fp32 and prenorm else x)
        if residual is None
        else result
    )
    if bias is not None:
        y = pk.glu(g, shim.cast(y + shim.cast(bias, dtype), dtype), activation=activation)
    return (y, total) if prenorm else y
