from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern import reference
from polykern._check.case import Arguments, Case, Family, Named
from polykern._operator import Array

_Build = Callable[[np.random.Generator], Arguments]
# Quantising rounds, and float64 may round the other way than the reference's float32 does.
_SINGLES = ("float32", "float16", "bfloat16")


def _family(
    name: str, main: tuple[str, ...], outputs: tuple[str, ...] = ("out",), **options: Any
) -> Family:
    def by_name(function: Callable[..., Any]) -> Callable[..., Named]:
        def run(**arguments: Any) -> Named:
            results = function(**arguments)
            return dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))

        return run

    defaults: dict[str, Any] = {
        "run": by_name(getattr(pk, name)),
        "reference": by_name(getattr(reference, name)),
        "reference_grads": lambda grads, **arguments: {},
        "differentiable": (),
    }
    return Family(name, main=main, single=("scale",), **defaults | options)


QUANTIZE = _family("quantize", ("x",), ("q", "scale"))
QUANTIZE_WEIGHT = _family("quantize_weight", ("weight",), ("qweight", "scale"))
# An extra tensor, `like`, has the dtype under test.
DEQUANTIZE = _family(
    "dequantize",
    ("like", "out"),
    run=lambda like, **arguments: {"out": pk.dequantize(**arguments, dtype=like.dtype)},
    reference=lambda like, **arguments: {"out": reference.dequantize(**arguments)},
)
DEQUANTIZE_WEIGHT = _family(
    "dequantize_weight",
    ("like", "out"),
    run=lambda like, **arguments: {"out": pk.dequantize_weight(**arguments, dtype=like.dtype)},
    reference=lambda like, **arguments: {"out": reference.dequantize_weight(**arguments)},
)
INT8_MATMUL = _family("int8_matmul", ())
A8W8 = _family("a8w8_linear", ("x", "out"))
WEIGHT_ONLY = _family(
    "weight_only_linear",
    ("x", "out"),
    differentiable=("x", "bias"),
    reference_grads=lambda grads, qweight, scale, **_: dict(
        zip(
            ("x", "bias"),
            reference.weight_only_linear_grads(grads["out"], qweight, scale),
            strict=True,
        )
    ),
)
MATMUL = _family(
    "matmul",
    ("a", "b", "out"),
    differentiable=("a", "b"),
    reference_grads=lambda grads, a, b: dict(
        zip("ab", reference.matmul_grads(grads["out"], a, b), strict=True)
    ),
)


def _uneven(random: np.random.Generator, *shape: int) -> Array:
    """Rows differ in size, and the second is all zeros."""
    x = random.normal(size=shape) * np.exp(random.normal(size=(*shape[:-1], 1)))
    if len(shape) > 1:
        x[..., 1:2, :] = 0
    return np.asarray(x)


def _bytes(random: np.random.Generator, *shape: int) -> Array:
    return random.integers(-128, 128, shape).astype(np.int8)


def _given(options: Arguments, random: np.random.Generator) -> Arguments:
    """Tuples are the shapes of scales."""
    return {
        name: random.uniform(0.01, 0.03, x) if isinstance(x, tuple) else x
        for name, x in options.items()
    }


def floats(name: str, *shape: int, **options: Any) -> _Build:
    return lambda random: {name: _uneven(random, *shape), **_given(options, random)}


def _ties(rounding: str) -> _Build:
    return lambda _: {
        "x": np.arange(-300, 300).reshape(6, 100) / 8,
        "scale": 0.25,
        "rounding": rounding,
    }


def _weight(
    random: np.random.Generator, channels: int, size: int, bits: int, group: int | None
) -> Arguments:
    """Any codes, with -8 and -128 among them."""
    qweight = _bytes(random, channels, size * bits // 8)
    shape = (channels,) if group is None else (channels, size // group)
    return {
        "qweight": qweight.view(np.uint8) if bits == 4 else qweight,
        "scale": random.uniform(0.01, 0.1, shape) / 2**bits,
    }


def _stored(channels: int, size: int, bits: int = 8, group: int | None = None) -> _Build:
    return lambda random: _weight(random, channels, size, bits, group) | {"like": np.zeros(1)}


def _codes(*shape: int, **options: Any) -> _Build:
    return lambda random: {
        "q": _bytes(random, *shape),
        "like": np.zeros(1),
        **_given(options, random),
    }


def integers(rows: tuple[int, ...], columns: int, terms: int) -> _Build:
    return lambda random: {"a": _bytes(random, *rows, terms), "b": _bytes(random, terms, columns)}


def _extremes(rows: int) -> _Build:
    def build(_: np.random.Generator) -> Arguments:
        values = np.array([-128, 127], np.int8)
        return {
            "a": np.resize(values, rows)[:, None].repeat(131071, 1),
            "b": np.tile(values, (131071, 1)),
        }

    return build


def layer(
    rows: tuple[int, ...],
    channels: int,
    size: int,
    bits: int = 8,
    group: int | None = None,
    bias: bool = True,
    **options: Any,
) -> _Build:
    def build(random: np.random.Generator) -> Arguments:
        arguments = _weight(random, channels, size, bits, group) | _given(options, random)
        arguments["x"] = _uneven(random, *rows, size)
        return arguments | ({"bias": random.normal(0, 0.2, channels)} if bias else {})

    return build


def factors(rows: tuple[int, ...], columns: int, terms: int) -> _Build:
    return lambda random: {
        "a": random.normal(size=(*rows, terms)),
        "b": random.normal(size=(terms, columns)),
    }


# Rows, N and K.
_SHAPES = [
    ((), 48, 64),
    ((1,), 300, 2304),
    ((4,), 2100, 100),
    ((16,), 80, 1024),
    ((17,), 7, 12),
    ((64,), 129, 640),
    ((5, 13), 48, 70),
    ((300,), 520, 1152),
    ((130,), 259, 2),
    ((0,), 8, 32),
    ((3,), 0, 32),
    ((70,), 8, 0),
]


def _named(rows: tuple[int, ...], columns: int, terms: int) -> str:
    return f"{list(rows)} by {columns} by {terms}"


CASES = (
    Case(QUANTIZE, "by row", floats("x", 3, 5, 200), everywhere=True, dtypes=_SINGLES),
    *(
        Case(QUANTIZE, f"{list(shape)}", floats("x", *shape), dtypes=_SINGLES)
        for shape in [(7,), (300, 12), (140, 4096), (3, 40000), (0, 8), (4, 0)]
    ),
    Case(QUANTIZE, "one scale", floats("x", 9, 33, scale=(1,)), dtypes=_SINGLES),
    Case(
        QUANTIZE,
        "given scales",
        floats("x", 2, 9, 64, scale=(2, 9, 1)),
        everywhere=True,
        dtypes=_SINGLES,
    ),
    *(Case(QUANTIZE, f"ties {rounding}", _ties(rounding)) for rounding in ("even", "away")),
    Case(QUANTIZE_WEIGHT, "8 bits", floats("weight", 48, 100), everywhere=True, dtypes=_SINGLES),
    Case(
        QUANTIZE_WEIGHT,
        "4 bits in groups",
        floats("weight", 10, 192, bits=4, group_size=64),
        everywhere=True,
        dtypes=_SINGLES,
    ),
    *(
        Case(
            QUANTIZE_WEIGHT,
            f"{size}, {bits} bits, {group}",
            floats("weight", 80, size, bits=bits, group_size=group),
            dtypes=_SINGLES,
        )
        for size, bits, group in [
            (14, 4, None),
            (96, 4, 32),
            (384, 8, 128),
            (0, 8, None),
            (0, 4, 32),
        ]
    ),
    Case(DEQUANTIZE, "by row", _codes(3, 5, 200, scale=(3, 5, 1)), everywhere=True),
    Case(DEQUANTIZE, "without the last axis", _codes(6, 1100, scale=(6,))),
    Case(DEQUANTIZE, "a number", _codes(7, scale=0.25), everywhere=True),
    Case(DEQUANTIZE_WEIGHT, "4 bits in groups", _stored(10, 640, 4, 32), everywhere=True),
    Case(DEQUANTIZE_WEIGHT, "4 bits", _stored(5, 14, 4)),
    Case(DEQUANTIZE_WEIGHT, "8 bits in groups", _stored(5, 256, 8, 128)),
    Case(DEQUANTIZE_WEIGHT, "empty", _stored(5, 0)),
    Case(INT8_MATMUL, "few", integers((3,), 70, 130), everywhere=True, dtypes=["float32"]),
    Case(INT8_MATMUL, "many", integers((2, 40), 70, 130), everywhere=True, dtypes=["float32"]),
    *(Case(INT8_MATMUL, _named(*shape), integers(*shape), dtypes=["float32"]) for shape in _SHAPES),
    *(
        Case(INT8_MATMUL, f"the largest sums, {rows} rows", _extremes(rows), dtypes=["float32"])
        for rows in (2, 65)
    ),
    Case(A8W8, "few", layer((3,), 48, 160), everywhere=True, dtypes=_SINGLES),
    Case(
        A8W8, "many", layer((2, 40), 72, 160, activation="silu"), everywhere=True, dtypes=_SINGLES
    ),
    *(Case(A8W8, _named(*shape), layer(*shape), dtypes=_SINGLES) for shape in _SHAPES),
    *(
        Case(
            A8W8,
            f"{activation}, {rows} rows",
            layer((rows,), 50, 256, bias=rows > 5, activation=activation, x_scale=x_scale),
        )
        for rows in (5, 70)
        for activation, x_scale in [("relu", 2**-5), ("gelu", 2**-6), ("silu", 2**-4)]
    ),
    Case(A8W8, "given scales", layer((70,), 48, 64, x_scale=(70,)), dtypes=_SINGLES),
    Case(WEIGHT_ONLY, "few", layer((3,), 48, 192, 4, 64), everywhere=True),
    Case(WEIGHT_ONLY, "many", layer((2, 40), 72, 160), everywhere=True),
    *(
        Case(WEIGHT_ONLY, f"{_named(*shape)}, {bits} bits", layer(*shape, bits))
        for shape in _SHAPES
        for bits in (8, 4)
    ),
    *(
        Case(
            WEIGHT_ONLY,
            f"{rows} rows, {bits} bits in {group}",
            layer((rows,), 136, 11 * group, bits, group, bias=False),
        )
        for rows in (7, 32, 150)
        for bits in (8, 4)
        for group in (32, 64, 128)
    ),
    *(
        Case(
            WEIGHT_ONLY,
            f"many tiles, {bits} bits",
            layer((1500,), 5000, 96, bits, group),
            dtypes=_SINGLES[1:],
        )
        for bits, group in [(8, None), (4, 32)]
    ),
    Case(MATMUL, "plain", factors((2, 40), 72, 136), everywhere=True),
    *(Case(MATMUL, _named(*shape), factors(*shape)) for shape in _SHAPES),
)
