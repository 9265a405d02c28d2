"""Quantising activations and weights to integers, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern._arguments import check_scalars, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call, shim_for
from polykern._operator import Allocator, Attr, Input, Operator, Output, Tensor, Tensors

ROUNDINGS = ("even", "away", "outward")
DTYPES = ("float32", "float16", "bfloat16", "float64")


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
    return Quantized(*call(QUANTIZE, (x, tensor), (number, ROUNDINGS.index(rounding))))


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
    return call(DEQUANTIZE, (q, tensor), (dtype_number("dequantize", dtype), False))[0]


def quantize_weight(
    weight: Tensor, *, bits: int = 8, group_size: int | None = None
) -> QuantizedWeight:
    """Quantises `[N,K]` with a scale for each channel, or for each group of 32, 64 or 128 along K.

    Returns:
        `(qweight, scale)`. `qweight` is int8 `[N,K]`, or for 4 bits uint8 `[N,K/2]`. `scale` is
        float32 `[N]` or `[N,K/group_size]`. Both are the same on every device, and can be stored.
    """
    check_scalars("quantize_weight", bits=bits, group_size=group_size)
    return QuantizedWeight(*call(QUANTIZE_WEIGHT, (weight,), (bits, group_size)))


def dequantize_weight(qweight: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    """The `[N,K]` weight that the results of `quantize_weight` stand for, in `dtype`."""
    return call(DEQUANTIZE_WEIGHT, (qweight, scale), (dtype_number("dequantize_weight", dtype),))[0]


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


def rows_of(function: str, name: str, tensor: Tensor) -> tuple[int, ...]:
    if len(tensor.shape) == 0:
        raise wrong_shape(function, name, "[...,K]", tensor)
    return tuple(tensor.shape[:-1])


def matrix_shape(function: str, name: str, meaning: str, tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2:
        raise wrong_shape(function, name, meaning, tensor)
    return tensor.shape[0], tensor.shape[1]


def weight_shape(new: Allocator, function: str, qweight: Tensor) -> tuple[int, int]:
    """N and K."""
    channels, size = matrix_shape(function, "qweight", "[N,K], or [N,K/2] for 4 bits", qweight)
    return channels, size * 2 if new.dtype(qweight) == "uint8" else size


def _allocate_quantized(new: Allocator, x: Tensor, *_: object) -> Tensors:
    return new.empty(x.shape, "int8", x), new.empty((*rows_of("quantize", "x", x), 1), "float32", x)


def _allocate_weight(
    new: Allocator, weight: Tensor, bits: int, group_size: int | None, scale_dtype: int = 0
) -> Tensors:
    channels, size = matrix_shape("quantize_weight", "weight", "[N,K]", weight)
    if group_size is not None and group_size not in (32, 64, 128):
        raise ValueError(
            f"quantize_weight: group_size must be 32, 64, 128 or None, got {group_size!r}"
        )
    groups = () if group_size is None else (-(-size // group_size),)
    return _plain_weight(new, channels, size, bits, weight), new.empty(
        (channels, *groups), DTYPES[scale_dtype], weight
    )


def _plain_weight(new: Allocator, channels: int, size: int, bits: int, beside: Tensor) -> Tensor:
    if bits == 4:
        return new.empty((channels, size // 2), "uint8", beside)
    return new.empty((channels, size), "int8", beside)


def _allocate_repacked(
    new: Allocator, weight: Tensor, bits: int, _: bool, interleave: bool
) -> Tensors:
    rows, columns = matrix_shape("repack_weight", "weight", "[N,K]", weight)
    per_byte = 2 if bits == 4 else 1
    if interleave:
        return (new.empty((rows // per_byte, columns * per_byte), "int8", weight),)
    return (_plain_weight(new, rows * per_byte, columns, bits, weight),)


# Results' dtypes are places in DTYPES, which only the allocation reads.
_DTYPE = Attr("dtype", "int", in_core=False)

QUANTIZE = Operator(
    "quantize",
    function="quantize",
    lead="x",
    inputs=(Input("x", autocast="policy"), Input("scale", optional=True)),
    attrs=(Attr("fixed_scale", "float?", None), Attr("rounding", "int", 0)),
    outputs=(Output("q"), Output("used_scale")),
    allocate=_allocate_quantized,
    constants={"multiply": False, "least": -127, "most": 127},
)

# Multiplies by the scale, between any bounds.
QUANTIZE_BY_FACTOR = Operator(
    "quantize_by_factor",
    function="quantize",
    core="quantize",
    lead="x",
    inputs=(Input("x"), Input("shift", optional=True), Input("smooth", optional=True)),
    attrs=(
        Attr("fixed_scale", "float"),
        *(Attr(name, "int") for name in ("rounding", "least", "most")),
    ),
    outputs=QUANTIZE.outputs,
    allocate=_allocate_quantized,
    constants={"multiply": True},
)

DEQUANTIZE = Operator(
    "dequantize",
    function="dequantize",
    lead="q",
    inputs=(Input("q"), Input("scale")),
    attrs=(_DTYPE, Attr("by_column", "bool", False)),
    outputs=(Output("out"),),
    allocate=lambda new, q, _, dtype, by_column: (new.empty(q.shape, DTYPES[dtype], q),),
)

QUANTIZE_WEIGHT = Operator(
    "quantize_weight",
    function="quantize_weight",
    lead="weight",
    inputs=(Input("weight", autocast="policy"),),
    attrs=(Attr("bits", "int", 8), Attr("group_size", "int?", None)),
    outputs=(Output("qweight"), Output("scale")),
    allocate=_allocate_weight,
    constants={"rounding": 0, "lenient": False},
)

# Rounds ties away from zero, and divides by scales that are already rounded to their dtype.
QUANTIZE_WEIGHT_LENIENTLY = Operator(
    "quantize_weight_leniently",
    function="quantize_weight",
    core="quantize_weight",
    lead="weight",
    inputs=(Input("weight"),),
    attrs=(*QUANTIZE_WEIGHT.attrs, _DTYPE),
    outputs=QUANTIZE_WEIGHT.outputs,
    allocate=_allocate_weight,
    constants={"rounding": 1, "lenient": True},
)

DEQUANTIZE_WEIGHT = Operator(
    "dequantize_weight",
    function="dequantize_weight",
    lead="qweight",
    inputs=(Input("qweight"), Input("scale")),
    attrs=(_DTYPE,),
    outputs=(Output("weight"),),
    allocate=lambda new, qweight, _, dtype: (
        new.empty(weight_shape(new, "dequantize_weight", qweight), DTYPES[dtype], qweight),
    ),
)

REPACK_WEIGHT = Operator(
    "repack_weight",
    function="repack_weight",
    lead="weight",
    inputs=(Input("weight"),),
    attrs=(Attr("bits", "int"), Attr("sm_70", "bool"), Attr("interleave", "bool")),
    outputs=(Output("repacked"),),
    allocate=_allocate_repacked,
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
