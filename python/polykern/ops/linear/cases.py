from __future__ import annotations

from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case
from polykern.ops.linear import reference
from polykern.ops.quantize.cases import (
    SINGLES,
    Build,
    quantized_family,
    random_bytes,
    random_weight,
    uneven,
    with_scales,
)

INT8_MATMUL = quantized_family(pk.int8_matmul, reference.int8_matmul, ())
A8W8 = quantized_family(pk.a8w8_linear, reference.a8w8_linear, ("x", "out"))
WEIGHT_ONLY = quantized_family(
    pk.weight_only_linear,
    reference.weight_only_linear,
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
MATMUL = quantized_family(
    pk.matmul,
    reference.matmul,
    ("a", "b", "out"),
    differentiable=("a", "b"),
    reference_grads=lambda grads, a, b: dict(
        zip("ab", reference.matmul_grads(grads["out"], a, b), strict=True)
    ),
)


def integers(rows: tuple[int, ...], columns: int, size_k: int) -> Build:
    return lambda random: {
        "a": random_bytes(random, *rows, size_k),
        "b": random_bytes(random, size_k, columns),
    }


def _extremes(rows: int) -> Build:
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
) -> Build:
    def build(random: np.random.Generator) -> Arguments:
        arguments = random_weight(random, channels, size, bits, group) | with_scales(
            options, random
        )
        arguments["x"] = uneven(random, *rows, size)
        return arguments | ({"bias": random.normal(0, 0.2, channels)} if bias else {})

    return build


def factors(rows: tuple[int, ...], columns: int, size_k: int) -> Build:
    return lambda random: {
        "a": random.normal(size=(*rows, size_k)),
        "b": random.normal(size=(size_k, columns)),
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
    ((790,), 41, 258),
    ((0,), 8, 32),
    ((3,), 0, 32),
    ((70,), 8, 0),
]


def _named(rows: tuple[int, ...], columns: int, size_k: int) -> str:
    return f"{list(rows)} by {columns} by {size_k}"


CASES = (
    Case(INT8_MATMUL, "few", integers((3,), 70, 130), everywhere=True, dtypes=["float32"]),
    Case(INT8_MATMUL, "many", integers((2, 40), 70, 130), everywhere=True, dtypes=["float32"]),
    *(Case(INT8_MATMUL, _named(*shape), integers(*shape), dtypes=["float32"]) for shape in _SHAPES),
    *(
        Case(INT8_MATMUL, f"the largest sums, {rows} rows", _extremes(rows), dtypes=["float32"])
        for rows in (2, 65)
    ),
    Case(A8W8, "few", layer((3,), 48, 160), everywhere=True, dtypes=SINGLES),
    Case(A8W8, "many", layer((2, 40), 72, 160, activation="silu"), everywhere=True, dtypes=SINGLES),
    *(Case(A8W8, _named(*shape), layer(*shape), dtypes=SINGLES) for shape in _SHAPES),
    *(
        Case(
            A8W8,
            f"{activation}, {rows} rows",
            layer((rows,), 50, 256, bias=rows > 5, activation=activation, x_scale=x_scale),
        )
        for rows in (5, 70)
        for activation, x_scale in [("relu", 2**-5), ("gelu", 2**-6), ("silu", 2**-4)]
    ),
    *(
        Case(A8W8, f"{columns} columns", layer((1000,), columns, 48), dtypes=SINGLES[1:])
        for columns in (1100, 2200)
    ),
    Case(A8W8, "given scales", layer((70,), 48, 64, x_scale=(70,)), dtypes=SINGLES),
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
            dtypes=SINGLES[1:],
        )
        for bits, group in [(8, None), (4, 32)]
    ),
    Case(WEIGHT_ONLY, "odd sizes", layer((21,), 35, 67)),
    Case(MATMUL, "odd sizes", factors((21,), 35, 67)),
    Case(MATMUL, "a long K", factors((70,), 136, 2600)),
    Case(MATMUL, "plain", factors((2, 40), 72, 136), everywhere=True),
    *(Case(MATMUL, _named(*shape), factors(*shape)) for shape in _SHAPES),
)
