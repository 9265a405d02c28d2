"""Paddle's weight-only operators, on weights in its own layouts."""

from __future__ import annotations

from typing import Any

from polykern._arguments import check_scalars, matrix_shape, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
from polykern.ops import linear, quantize

_BITS = {"weight_only_int8": 8, "weight_only_int4": 4}
_ARCHITECTURES = (70, 75, 80, 86, 89, 90, 100)


def weight_quantize(
    x: Tensor, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
) -> tuple[Tensor, Tensor]:
    """Quantises `[K,N]` to the very bytes that Paddle's CPU operator gives."""
    function = "weight_quantize"
    shim = find_shim(function, "x", x)
    if len(x.shape) != 2 or x.shape[1] % 16:
        raise wrong_shape(function, "x", "[K,N], with N a multiple of 16", x)
    plain, sm_70 = algo == "llm.int8", _is_sm_70(function, arch)
    bits, group = 8 if plain else _bits(function, algo), _group(function, group_size)
    dtype = quantize.dtype_number(function, "float32" if plain else shim.dtype(x))
    weight, scale = quantize.QUANTIZE_WEIGHT_LENIENTLY.call(
        weight=x.T, bits=bits, group_size=group, dtype=dtype
    )
    if not plain:
        (weight,) = quantize.REPACK_WEIGHT.call(
            weight=weight, bits=bits, sm_70=sm_70, interleave=True
        )
    return weight, scale if group is None else _transposed(scale)


def convert_weight(
    weight: Tensor,
    scale: Tensor,
    algo: str = "weight_only_int8",
    arch: int | None = None,
    group_size: int = -1,
) -> quantize.QuantizedWeight:
    """Turns the results of Paddle's `weight_quantize` into those of `polykern.quantize_weight`."""
    return _convert("convert_weight", weight, scale, algo, arch, group_size)


def weight_dequantize(
    x: Tensor,
    scale: Tensor,
    algo: str = "weight_only_int8",
    out_dtype: Any = "float16",
    group_size: int = -1,
) -> Tensor:
    """Returns `[K,N]`. As in Paddle, it has the scale's dtype whatever `out_dtype` is."""
    function = "weight_dequantize"
    converted = _convert(function, x, scale, algo, None, group_size)
    dtype = find_shim(function, "scale", scale).dtype(scale)
    return _transposed(quantize.dequantize_weight(*converted, dtype))


def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_dtype: Any = "int8",
    arch: int | None = None,
    group_size: int = -1,
) -> Tensor:
    """It converts the weight at every call. `convert_weight` does that once."""
    function = "weight_only_linear"
    if weight_dtype not in ("int8", "int4"):
        raise ValueError(f"{function}: weight_dtype must be 'int8' or 'int4', got {weight_dtype!r}")
    find_shim(function, "weight_scale", weight_scale)
    converted = _convert(
        function, weight, weight_scale, f"weight_only_{weight_dtype}", arch, group_size
    )
    return linear.weight_only_linear(x, *converted, bias)


def _convert(
    function: str, weight: Tensor, scale: Tensor, algo: str, arch: int | None, group_size: int
) -> quantize.QuantizedWeight:
    find_shim(function, "weight", weight)
    shim = find_shim(function, "scale", scale)
    size = matrix_shape(function, "weight", "[N,K], or [N/2,K] for 4 bits", weight)[1]
    group = _group(function, group_size)
    if algo != "llm.int8":
        (weight,) = quantize.REPACK_WEIGHT.call(
            weight=weight,
            bits=_bits(function, algo),
            sm_70=_is_sm_70(function, arch),
            interleave=False,
        )
    expected = [weight.shape[0]] if group is None else [-(-size // group), weight.shape[0]]
    if list(scale.shape) != expected:
        raise wrong_shape(
            function,
            "scale",
            f"{'[N]' if group is None else '[K/group_size,N]'} = {expected}",
            scale,
        )
    if not shim.dtype(scale).startswith(("float", "bfloat")):
        raise TypeError(f"{function}: scale must be floating point, got {shim.dtype(scale)}")
    scale = shim.cast(scale, "float32")
    if group is None:
        return quantize.QuantizedWeight(weight, scale)
    if size % group == 0:
        return quantize.QuantizedWeight(weight, _transposed(scale))
    if size % 32:
        raise wrong_shape(function, "weight", "[N,K], with K a multiple of 32 for groups", weight)
    # Our groups divide K, so a short last group makes all of them smaller.
    repeats = group // next(smaller for smaller in (group, 64, 32) if size % smaller == 0)
    repeated = shim.flatten(shim.library.stack([scale] * repeats, 1), 0, 1)
    return quantize.QuantizedWeight(weight, _transposed(repeated[: size * repeats // group]))


def _transposed(matrix: Tensor) -> Tensor:
    """Contiguous, as Paddle's results are."""
    return matrix.T.reshape([-1]).reshape([matrix.shape[1], matrix.shape[0]])


def _bits(function: str, algo: str) -> int:
    if algo in ("w4a8", "w4afp8"):
        raise NotImplementedError(f"{function}: algo {algo!r} is not supported")
    if algo not in _BITS:
        raise ValueError(f"{function}: algo must be one of {[*_BITS, 'llm.int8']}, got {algo!r}")
    return _BITS[algo]


def _is_sm_70(function: str, arch: int | None) -> bool:
    check_scalars(function, arch=arch)
    if arch is not None and arch not in _ARCHITECTURES:
        raise ValueError(f"{function}: arch must be None or one of {_ARCHITECTURES}, got {arch!r}")
    return arch == 70


def _group(function: str, group_size: int) -> int | None:
    check_scalars(function, group_size=group_size)
    if group_size not in (-1, 64, 128):
        raise ValueError(f"{function}: group_size must be -1, 64 or 128, got {group_size!r}")
    return None if group_size == -1 else group_size
