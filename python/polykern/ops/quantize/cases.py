from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern._operator import Array
from polykern.ops.quantize import reference

Build = Callable[[np.random.Generator], Arguments]
# Quantising rounds, and float64 may round the other way than the reference's float32 does.
SINGLES = ("float32", "float16", "bfloat16")


def quantized_family(
    function: Callable[..., Any],
    definition: Callable[..., Any],
    main: tuple[str, ...],
    outputs: tuple[str, ...] = ("out",),
    **options: Any,
) -> Family:
    def by_name(function: Callable[..., Any]) -> Callable[..., Named]:
        def run(**arguments: Any) -> Named:
            results = function(**arguments)
            return dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))

        return run

    defaults: dict[str, Any] = {
        "run": by_name(function),
        "reference": by_name(definition),
        "reference_grads": lambda grads, **arguments: {},
        "differentiable": (),
    }
    return Family(function.__name__, main=main, single=("scale",), **defaults | options)


QUANTIZE = quantized_family(pk.quantize, reference.quantize, ("x",), ("q", "scale"))
QUANTIZE_WEIGHT = quantized_family(
    pk.quantize_weight, reference.quantize_weight, ("weight",), ("qweight", "scale")
)
# An extra tensor, `like`, has the dtype under test.
DEQUANTIZE = quantized_family(
    pk.dequantize,
    reference.dequantize,
    ("like", "out"),
    run=lambda like, **arguments: {"out": pk.dequantize(**arguments, dtype=like.dtype)},
    reference=lambda like, **arguments: {"out": reference.dequantize(**arguments)},
)
DEQUANTIZE_WEIGHT = quantized_family(
    pk.dequantize_weight,
    reference.dequantize_weight,
    ("like", "out"),
    run=lambda like, **arguments: {"out": pk.dequantize_weight(**arguments, dtype=like.dtype)},
    reference=lambda like, **arguments: {"out": reference.dequantize_weight(**arguments)},
)


def uneven(random: np.random.Generator, *shape: int) -> Array:
    """Rows differ in size, and the second is all zeros."""
    x = random.normal(size=shape) * np.exp(random.normal(size=(*shape[:-1], 1)))
    if len(shape) > 1:
        x[..., 1:2, :] = 0
    return np.asarray(x)


def random_bytes(random: np.random.Generator, *shape: int) -> Array:
    return random.integers(-128, 128, shape).astype(np.int8)


def with_scales(options: Arguments, random: np.random.Generator) -> Arguments:
    """Tuples are the shapes of scales."""
    return {
        name: random.uniform(0.01, 0.03, x) if isinstance(x, tuple) else x
        for name, x in options.items()
    }


def floats(name: str, *shape: int, **options: Any) -> Build:
    return lambda random: {name: uneven(random, *shape), **with_scales(options, random)}


def _ties(rounding: str) -> Build:
    return lambda _: {
        "x": np.arange(-300, 300).reshape(6, 100) / 8,
        "scale": 0.25,
        "rounding": rounding,
    }


def random_weight(
    random: np.random.Generator, channels: int, size: int, bits: int, group: int | None
) -> Arguments:
    """Any quantised values, with -8 and -128 among them, and scales of either sign."""
    qweight = random_bytes(random, channels, size * bits // 8)
    shape = (channels,) if group is None else (channels, size // group)
    return {
        "qweight": qweight.view(np.uint8) if bits == 4 else qweight,
        "scale": random.uniform(0.01, 0.1, shape) * random.choice([-1, 1], shape) / 2**bits,
    }


def stored_weight(channels: int, size: int, bits: int = 8, group: int | None = None) -> Build:
    return lambda random: random_weight(random, channels, size, bits, group) | {"like": np.zeros(1)}


def stored_rows(*shape: int, **options: Any) -> Build:
    return lambda random: {
        "q": random_bytes(random, *shape),
        "like": np.zeros(1),
        **with_scales(options, random),
    }


CASES = (
    Case(QUANTIZE, "by row", floats("x", 3, 5, 200), everywhere=True, dtypes=SINGLES),
    *(
        Case(QUANTIZE, f"{list(shape)}", floats("x", *shape), dtypes=SINGLES)
        for shape in [(7,), (300, 12), (140, 4096), (3, 40000), (0, 8), (4, 0)]
    ),
    Case(QUANTIZE, "one scale", floats("x", 9, 33, scale=(1,)), dtypes=SINGLES),
    Case(
        QUANTIZE,
        "given scales",
        floats("x", 2, 9, 64, scale=(2, 9, 1)),
        everywhere=True,
        dtypes=SINGLES,
    ),
    *(Case(QUANTIZE, f"ties {rounding}", _ties(rounding)) for rounding in ("even", "away")),
    Case(QUANTIZE_WEIGHT, "8 bits", floats("weight", 48, 100), everywhere=True, dtypes=SINGLES),
    Case(
        QUANTIZE_WEIGHT,
        "4 bits in groups",
        floats("weight", 10, 192, bits=4, group_size=64),
        everywhere=True,
        dtypes=SINGLES,
    ),
    *(
        Case(
            QUANTIZE_WEIGHT,
            f"{size}, {bits} bits, {group}",
            floats("weight", 80, size, bits=bits, group_size=group),
            dtypes=SINGLES,
        )
        for size, bits, group in [
            (14, 4, None),
            (96, 4, 32),
            (384, 8, 128),
            (0, 8, None),
            (0, 4, 32),
        ]
    ),
    Case(DEQUANTIZE, "by row", stored_rows(3, 5, 200, scale=(3, 5, 1)), everywhere=True),
    Case(DEQUANTIZE, "without the last axis", stored_rows(6, 1100, scale=(6,))),
    Case(DEQUANTIZE, "a number", stored_rows(7, scale=0.25), everywhere=True),
    Case(DEQUANTIZE_WEIGHT, "4 bits in groups", stored_weight(10, 640, 4, 32), everywhere=True),
    Case(DEQUANTIZE_WEIGHT, "4 bits", stored_weight(5, 14, 4)),
    Case(DEQUANTIZE_WEIGHT, "8 bits in groups", stored_weight(5, 256, 8, 128)),
    Case(DEQUANTIZE_WEIGHT, "empty", stored_weight(5, 0)),
)
