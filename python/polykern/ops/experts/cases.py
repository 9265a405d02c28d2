from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family
from polykern._operator import Array
from polykern.ops.experts import reference
from polykern.ops.glu import ACTIVATIONS
from polykern.ops.quantize.cases import Build, random_weight

GPT_OSS: Arguments = {"interleaved": True, "alpha": 1.702, "up_offset": 1.0, "limit": 1.3}
# The bits and the group size of a quantised stack.
Scheme = tuple[int, int | None]


def _grouped_family(name: str, differentiable: Sequence[str]) -> Family:
    return Family(
        name,
        run=lambda **arguments: {"y": pk.grouped_matmul(**arguments)},
        reference=lambda **arguments: {"y": reference.grouped_matmul(**arguments)},
        reference_grads=lambda grads, **given: reference.grouped_matmul_grads(grads["y"], **given),
        main=("x", "weights", "y"),
        differentiable=differentiable,
        single=("scale",),
    )


def _experts_family(name: str, stacks: Sequence[str]) -> Family:
    return Family(
        name,
        run=lambda **arguments: {"out": pk.moe_experts(**arguments)},
        reference=lambda **arguments: {"out": reference.moe_experts(**arguments)},
        reference_grads=lambda grads, **given: reference.moe_experts_grads(grads["out"], **given),
        main=("x", "gate_up", "down", "out"),
        differentiable=("x", "weights", "gate_up_bias", "down_bias", *stacks),
        single=("gate_up_scale", "down_scale"),
    )


GROUPED = _grouped_family("grouped_matmul", ("x", "weights"))
QUANTIZED_GROUPED = _grouped_family("quantised grouped_matmul", ("x",))
EXPERTS = _experts_family("moe_experts", ("gate_up", "down"))
QUANTIZED_EXPERTS = _experts_family("quantised moe_experts", ())


def _stack(
    random: np.random.Generator,
    names: tuple[str, str],
    shape: tuple[int, int, int],
    scheme: Scheme | None,
) -> Arguments:
    """Its products with unit normal rows are about that size too."""
    count, rows, size = shape
    spread = max(size, 1) ** -0.5
    if scheme is None:
        values, more = random.normal(0, spread, shape), {}
    else:
        flat = random_weight(random, count * rows, size, *scheme)
        values, scale = (x.reshape(count, rows, *x.shape[1:]) for x in flat.values())
        more = {names[1]: scale * 60 * spread}
    return {names[0]: values} | more


def grouped(
    counts: Sequence[int],
    columns: int,
    size: int,
    spare: int = 0,
    scheme: Scheme | None = None,
) -> Build:
    """The rows after the last group are NaN."""

    def build(random: np.random.Generator) -> Arguments:
        x = random.normal(size=(sum(counts) + spare, size))
        x[sum(counts) :] = np.nan
        stack = _stack(random, ("weights", "scale"), (len(counts), columns, size), scheme)
        return {"x": x, "offsets": np.cumsum([0, *counts])} | stack

    return build


def layer(
    tokens: int,
    k: int,
    count: int,
    size: int,
    width: int,
    bias: bool = False,
    scheme: Scheme | None = None,
    choose: Callable[[Array], Array] = lambda experts: experts,
    **options: Any,
) -> Build:
    """Some choices are -1 and have NaN as their weight, and some tokens name an expert twice."""

    def build(random: np.random.Generator) -> Arguments:
        experts = choose(random.integers(0, count, (tokens, k)))
        experts.reshape(-1)[3::7] = -1
        arguments = {
            "x": random.normal(size=(tokens, size)),
            "experts": experts,
            "weights": np.where(experts < 0, np.nan, random.uniform(-0.5, 1, experts.shape)),
        }
        for name, shape in ("gate_up", (count, 2 * width, size)), ("down", (count, size, width)):
            arguments |= _stack(random, (name, f"{name}_scale"), shape, scheme)
            arguments |= {f"{name}_bias": random.normal(0, 0.5, shape[:2])} if bias else {}
            if scheme and ("limit" in options or options.get("activation") == "relu"):
                # Exact in 16 bits, or rounding would move values across the kink.
                arguments[f"{name}_scale"] = np.ldexp(0.5, np.frexp(arguments[f"{name}_scale"])[1])
        return arguments | options

    return build


def _crowded(experts: Array) -> Array:
    experts[:, 0] = 2
    return experts


_UNEVEN = (130, 0, 1, 17, 0, 300)
_SCHEMES: list[Scheme] = [(8, None), (8, 64), (4, None), (4, 32), (4, 128)]

CASES = (
    Case(GROUPED, "plain", grouped((9, 0, 20, 3), 24, 40, spare=2), everywhere=True),
    Case(GROUPED, "uneven", grouped(_UNEVEN, 136, 72, spare=140)),
    Case(GROUPED, "odd sizes", grouped((70, 5, 33), 67, 35, spare=1)),
    Case(GROUPED, "few rows", grouped((1, 0, 4, 19, 2), 72, 264)),
    Case(GROUPED, "wide", grouped((260, 3), 1032, 520)),
    Case(GROUPED, "odd numbers of tiles", grouped((5, 130, 0, 260, 20), 520, 72)),
    Case(GROUPED, "1024 experts", grouped([i * i % 5 for i in range(1024)], 8, 16)),
    Case(GROUPED, "sizes of 1", grouped((40,), 1, 1)),
    Case(GROUPED, "every group is empty", grouped((0, 0), 8, 8, spare=5)),
    Case(GROUPED, "no rows", grouped((0, 0), 8, 8)),
    Case(GROUPED, "no columns", grouped((3, 2), 0, 8)),
    Case(GROUPED, "no K", grouped((3, 2), 8, 0)),
    Case(QUANTIZED_GROUPED, "plain", grouped((9, 0, 20), 24, 64, 2, (4, 32)), everywhere=True),
    *(
        Case(QUANTIZED_GROUPED, f"{counts}, {scheme}", grouped(counts, 72, 384, 3, scheme))
        for counts in ((1, 0, 13), (140, 20))
        for scheme in _SCHEMES
    ),
    Case(QUANTIZED_GROUPED, "odd sizes", grouped((70, 5), 67, 35, scheme=(8, None))),
    Case(QUANTIZED_GROUPED, "odd sizes, 4 bits", grouped((7, 5), 67, 70, scheme=(4, None))),
    Case(QUANTIZED_GROUPED, "wide", grouped((30, 3), 520, 1152, scheme=(4, 128))),
    Case(EXPERTS, "plain", layer(40, 2, 4, 32, 24), everywhere=True),
    Case(EXPERTS, "GPT-OSS", layer(40, 3, 4, 24, 40, bias=True, **GPT_OSS), everywhere=True),
    *(
        Case(
            EXPERTS,
            f"{tokens} tokens, {size} by {width}, {name}",
            layer(tokens, 2, 3, size, width, True, **options),
        )
        for tokens in (6, 230)
        for size, width in ((72, 136), (37, 69))
        for name, options in (("halves", {}), ("GPT-OSS", GPT_OSS))
    ),
    *(Case(EXPERTS, str(name), layer(30, 2, 3, 48, 20, activation=name)) for name in ACTIVATIONS),
    Case(EXPERTS, "a limit on halves", layer(60, 2, 3, 48, 32, limit=0.9)),
    Case(EXPERTS, "one token", layer(1, 8, 16, 136, 40)),
    Case(EXPERTS, "one crowded expert", layer(700, 2, 40, 24, 16, True, choose=_crowded)),
    Case(EXPERTS, "1024 experts", layer(300, 4, 1024, 8, 8)),
    Case(EXPERTS, "wide", layer(300, 2, 2, 520, 904, True)),
    Case(EXPERTS, "wide, with no biases", layer(200, 2, 2, 136, 264)),
    Case(EXPERTS, "sizes of 1", layer(1, 1, 1, 1, 1, True)),
    Case(EXPERTS, "every choice is -1", layer(9, 2, 3, 8, 8, True, choose=lambda x: x * 0 - 1)),
    Case(EXPERTS, "no tokens", layer(0, 2, 3, 8, 8, True)),
    Case(EXPERTS, "no choices", layer(5, 0, 3, 8, 8, True)),
    Case(EXPERTS, "no channels", layer(5, 2, 3, 0, 8, True)),
    Case(EXPERTS, "no width", layer(9, 2, 3, 8, 0, True)),
    Case(QUANTIZED_EXPERTS, "plain", layer(20, 2, 4, 64, 32, scheme=(4, 32)), everywhere=True),
    *(
        Case(
            QUANTIZED_EXPERTS,
            f"{tokens} tokens, {scheme}",
            layer(tokens, 2, 2, 128, 256, False, scheme),
        )
        for tokens in (5, 90)
        for scheme in _SCHEMES
    ),
    Case(QUANTIZED_EXPERTS, "GPT-OSS", layer(50, 2, 3, 96, 160, True, (4, 32), **GPT_OSS)),
    Case(
        QUANTIZED_EXPERTS,
        "odd sizes",
        layer(50, 2, 3, 38, 70, True, (4, None), activation="sigmoid", up_offset=1.0),
    ),
)
