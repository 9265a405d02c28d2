"""Quantising activations and weights to integers, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern._allocation import DTYPES
from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._dispatch import shim_for
from polykern._operator import Operator, Tensor

ROUNDINGS = ("even", "away", "outward")


class Quantized(NamedTuple):
    q: Tensor
    scale: Tensor


class QuantizedWeight(NamedTuple):
    qweight: Tensor
    scale: Tensor


def quantize(
    x: Tensor, *, scale: float | Tensor | None = None, rounding: str = "even"
) -> Quantized:
    """Rounds `x / scale` to int8, from -127 to 127. It has no gradient.

    Args:
        x: `[...,K]`.
        scale: A number, or a tensor with one or with one for each row. By default it is each row's
            largest size / 127.
        rounding: Ties go to "even", or "away" from zero.

    Returns:
        `(q, scale)`, with `x ≈ q * scale`. `scale` is `[...,1]`, in float32.
    """
    if not isinstance(rounding, str) or rounding not in ROUNDINGS[:2]:
        raise ValueError(f"quantize: rounding must be one of {ROUNDINGS[:2]}, got {rounding!r}")
    tensor, number = tensor_or_number(QUANTIZE, x, scale)
    return Quantized(
        *QUANTIZE.call(x=x, scale=tensor, fixed_scale=number, rounding=ROUNDINGS.index(rounding))
    )


def dequantize(q: Tensor, scale: float | Tensor, dtype: Any) -> Tensor:
    """`q * scale` in `dtype`, which is a name or any library's dtype. It has no gradient.

    Args:
        q: `[...,K]`, in int8 or int32.
        scale: A number, or a tensor with one or with one for each row.
    """
    tensor, number = tensor_or_number(DEQUANTIZE, q, scale)
    if number is not None:
        tensor = shim_for(DEQUANTIZE, q).empty((1,), "float32", q)
        tensor[:] = float(number)
    return DEQUANTIZE.call(q=q, scale=tensor, dtype=dtype_number("dequantize", dtype))[0]


def quantize_weight(
    weight: Tensor, *, bits: int = 8, group_size: int | None = None
) -> QuantizedWeight:
    """Quantises `[N,K]` with a scale for each channel, or for each group of 32, 64 or 128 along K.

    Returns:
        `(qweight, scale)`. `qweight` is int8 `[N,K]`, or for 4 bits uint8 `[N,K/2]`. `scale` is
        float32 `[N]` or `[N,K/group_size]`. Both are the same on every device, and can be stored.
    """
    check_scalars("quantize_weight", bits=bits, group_size=group_size)
    return QuantizedWeight(*QUANTIZE_WEIGHT.call(weight=weight, bits=bits, group_size=group_size))


def dequantize_weight(qweight: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    """The `[N,K]` weight that the results of `quantize_weight` stand for, in `dtype`."""
    return DEQUANTIZE_WEIGHT.call(
        qweight=qweight,
        scale=scale,
        dtype=dtype_number("dequantize_weight", dtype),
    )[0]


def tensor_or_number(op: Operator, lead: Tensor, scale: Any) -> tuple[Tensor, Any]:
    if scale is None or isinstance(scale, shim_for(op, lead).tensor_types):
        return scale, None
    if isinstance(scale, int | float) or (
        getattr(scale, "shape", None) == () and not hasattr(scale, "__dlpack__")
    ):
        return None, scale
    return scale, None  # The call names what is wrong with it.


def dtype_number(function: str, dtype: Any) -> int:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = name.rpartition(".")[2].lower()
    if name not in DTYPES:
        raise TypeError(f"{function}: dtype must be one of {DTYPES}, got {dtype!r}")
    return DTYPES.index(name)


QUANTIZE = Operator(
    "quantize", inputs="x scale", attrs="fixed_scale rounding", outputs="q used_scale", autocast="x"
)

# Multiplies by the scale, between any bounds.
QUANTIZE_BY_FACTOR = Operator(
    "quantize_by_factor",
    function="quantize",
    core="quantize",
    inputs="x shift smooth",
    attrs="fixed_scale rounding least most",
    outputs="q used_scale",
    required="fixed_scale rounding least most",
    constants={"multiply": True},
)

DEQUANTIZE = Operator(
    "dequantize", inputs="q scale", attrs="dtype by_column", outputs="out", dtype="dtype"
)

QUANTIZE_WEIGHT = Operator(
    "quantize_weight",
    inputs="weight",
    attrs="bits group_size",
    outputs="qweight scale",
    autocast="weight",
)

# Rounds ties away from zero, and divides by scales that are already rounded to their dtype.
QUANTIZE_WEIGHT_LENIENTLY = Operator(
    "quantize_weight_leniently",
    function="quantize_weight",
    core="quantize_weight",
    inputs="weight",
    attrs="bits group_size dtype",
    outputs="qweight scale",
    dtype="dtype",
    constants={"rounding": ROUNDINGS.index("away"), "lenient": True},
)

DEQUANTIZE_WEIGHT = Operator(
    "dequantize_weight", inputs="qweight scale", attrs="dtype", outputs="weight", dtype="dtype"
)

REPACK_WEIGHT = Operator(
    "repack_weight",
    inputs="weight",
    attrs="bits sm_70 interleave",
    outputs="repacked",
    required="bits sm_70 interleave",
)

OPERATORS = (
    QUANTIZE,
    QUANTIZE_BY_FACTOR,
    DEQUANTIZE,
    QUANTIZE_WEIGHT,
    QUANTIZE_WEIGHT_LENIENTLY,
    DEQUANTIZE_WEIGHT,
    REPACK_WEIGHT,
)

declare_autocast("quantize", float16="keep", bfloat16="keep")
declare_autocast("quantize_weight", float16="keep", bfloat16="keep")
