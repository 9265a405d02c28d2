"""Paddle's and PaddleNLP's operators with quantised activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern._arguments import check_numbers, check_scalars, matrix_shape, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
from polykern.compat.paddle._flags import is_set
from polykern.ops import linear, quantize

_HALF_SUMS_FLAG = "FLAGS_gemm_use_half_precision_compute_type"


def matmul(
    x: Tensor,
    y: Tensor,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """int8 gives exact int32. y has one or two axes."""
    dtype = find_shim("matmul", "x", x).dtype(x)
    find_shim("matmul", "y", y)
    check_scalars("matmul", transpose_x=transpose_x, transpose_y=transpose_y)
    if out is not None:
        raise NotImplementedError("matmul: out is not supported")
    if len(y.shape) > 2:
        raise NotImplementedError(f"matmul: y must have at most two axes, got {list(y.shape)}")
    if transpose_x and len(x.shape) > 1:
        x = x.swapaxes(-1, -2)
    right = y[:, None] if len(y.shape) == 1 else y.T if transpose_y else y
    if dtype == "int8":
        product = linear.int8_matmul(x, right)
    else:
        sums = "float16" if dtype == "float16" and is_set(_HALF_SUMS_FLAG) else "float32"
        product = linear.matmul(x, right, accumulate=sums)
    return product[..., 0] if len(y.shape) == 1 else product


def quant_int8(
    input: Tensor,
    shift: Tensor | None,
    smooth: Tensor | None,
    scale: float,
    round_type: int,
    max_bound: float,
    min_bound: float,
) -> Tensor:
    """`clip(round(max_bound * scale * x))`. Ties go to even for type 0, and else away from zero."""
    check_scalars("quant_int8", round_type=round_type)
    if shift is None or smooth is None:
        shift = smooth = None
    rounding = "even" if round_type == 0 else "away"
    q, _ = _quantized("quant_int8", input, scale, rounding, min_bound, max_bound, shift, smooth)
    return q


def dequant_int8(input: Tensor, out_scale: Tensor, dtype: Any) -> Tensor:
    """int32 `[M,N]` times `[N]`."""
    number = quantize.dtype_number("dequant_int8", dtype)
    return quantize.DEQUANTIZE.call(q=input, scale=out_scale, dtype=number, by_column=True)[0]


def quant_linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
    scale_in: float = 1.0,
    scale_weights: Sequence[float] = (1.0,),
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
) -> Tensor:
    """w is int8 `[K,N]`, and the scales are reciprocals of largest sizes.

    As in Paddle, round type 1 moves every fraction away from zero.
    """
    function = "quant_linear"
    shim = find_shim(function, "x", x)
    find_shim(function, "w", w)
    size, channels = matrix_shape(function, "w", "[K,N]", w)
    for name, value, allowed in (
        ("in_num_col_dims", in_num_col_dims, range(1, len(x.shape))),
        ("activation_type", activation_type, ("", "relu")),
        ("padding_weights", padding_weights, (False,)),
        ("quant_round_type", quant_round_type, (0, 1)),
    ):
        check_scalars(function, **{name: value})
        if value not in allowed:
            raise ValueError(f"{function}: {name} must be one of {list(allowed)}, got {value!r}")
    if math.prod(x.shape[in_num_col_dims:]) != size:
        raise wrong_shape(function, "x", f"[...] with K = {size} after {in_num_col_dims} axes", x)
    if not hasattr(scale_weights, "__len__") or isinstance(scale_weights, str):
        raise TypeError(f"{function}: scale_weights must be a list, got {scale_weights!r}")
    if len(scale_weights) not in (1, channels):
        raise ValueError(
            f"{function}: scale_weights must hold 1 or N = {channels} numbers, "
            f"got {len(scale_weights)}"
        )

    if list(getattr(bias, "shape", ())) == [1, channels]:
        bias = bias[0]  # type: ignore[index]

    rounding = "outward" if quant_round_type else "even"
    tokens = shim.flatten(x, in_num_col_dims, len(x.shape) - 1)
    tokens = shim.flatten(tokens, 0, in_num_col_dims - 1)
    q, factors = _quantized(function, tokens, scale_in, rounding, quant_min_bound, quant_max_bound)
    scales = np.broadcast_to(1 / (quant_max_bound * np.array(scale_weights)), channels)
    (out,) = linear.SCALED_INT8.call(
        x=q,
        qweight=w.T,
        scale=shim.from_host(scales.astype(np.float32), x),
        bias=bias,
        x_scale=1 / factors,
        dtype=quantize.dtype_number(function, shim.dtype(x)),
        activation=linear.ACTIVATIONS[activation_type or None],
    )
    return out.reshape([*shim.sizes(x)[:in_num_col_dims], channels])


def llm_int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    threshold: float = 6.0,
) -> Tensor:
    """Columns of x that hold a size above `threshold` stay floating, and the rest become int8."""
    function = "llm_int8_linear"
    shim = find_shim(function, "x", x)
    check_numbers(function, threshold=threshold)
    scale = find_shim(function, "weight_scale", weight_scale).cast(weight_scale, "float32")
    if len(x.shape) == 0:
        raise wrong_shape(function, "x", "[...,K]", x)
    dtype = shim.dtype(x)
    tokens = shim.flatten(shim.cast(x, "float32")[None], 0, len(x.shape) - 1)
    large = shim.cast(abs(tokens) > float(threshold), "float32")
    outliers = shim.cast(large.sum(0) > 0, "float32")
    row_scales = quantize.quantize(tokens * (1 - large)).scale
    q, _ = quantize.quantize(tokens * (1 - outliers), scale=row_scales, rounding="away")
    (out,) = linear.SCALED_INT8.call(
        x=q,
        qweight=weight,
        scale=scale,
        bias=bias,
        x_scale=row_scales,
        dtype=quantize.dtype_number(function, "float32"),
    )
    rest = linear.weight_only_linear(shim.cast(tokens * outliers, dtype), weight, scale)
    out = shim.cast(out + shim.cast(rest, "float32"), dtype)
    return out.reshape([*shim.sizes(x)[:-1], out.shape[1]])


def _quantized(
    function: str,
    x: Tensor,
    scale: float,
    rounding: str,
    least: float,
    most: float,
    shift: Tensor | None = None,
    smooth: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """q, and what each row was multiplied by."""
    check_scalars(function, min_bound=least, max_bound=most)
    for name, bound, low, high in (("min_bound", least, -128, 0), ("max_bound", most, 1, 127)):
        if bound not in range(low, high + 1):
            raise ValueError(
                f"{function}: {name} must be a whole number from {low} to {high}, got {bound!r}"
            )
    check_numbers(function, scale=scale)
    factor = float(np.float32(most) * np.float32(scale))
    return quantize.QUANTIZE_BY_FACTOR.call(
        x=x,
        shift=shift,
        smooth=smooth,
        fixed_scale=factor,
        rounding=quantize.ROUNDINGS.index(rounding),
        least=int(least),
        most=int(most),
    )
