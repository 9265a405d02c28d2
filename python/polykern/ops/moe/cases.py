from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern._operator import Array
from polykern.ops.moe import DispatchResult, PermuteResult, reference

Builder = Callable[[np.random.Generator], Arguments]


def _dispatch_grads(grads: Named, **arguments: Any) -> Named:
    _, _, rows, _, experts = reference.moe_dispatch(**arguments)
    count = arguments["gates"].shape[1]
    x, gates = reference.moe_dispatch_grads(grads["y"], grads["weights"], rows, experts, count)
    return {"x": x, "gates": gates}


def _permute_grads(grads: Named, **arguments: Any) -> Named:
    _, rows, _ = reference.moe_permute(**arguments)
    return {"x": reference.moe_combine(grads["y"], None, rows)}


def _combine_grads(grads: Named, y: Array, rows: Array, weights: Array | None = None) -> Named:
    y, weights = reference.moe_combine_grads(grads["out"], y, weights, rows)
    return {"y": y, "weights": weights}


def _finite(name: str, output: Array) -> Named:
    """Weights are copies of gates, which may be NaN or infinite."""
    return {
        name: np.nan_to_num(output, nan=7, neginf=-9, posinf=9) if name == "weights" else output
    }


DISPATCH = Family(
    "moe_dispatch",
    run=lambda **arguments: pk.moe_dispatch(**arguments)._asdict(),
    reference=lambda **arguments: DispatchResult(*reference.moe_dispatch(**arguments))._asdict(),
    reference_grads=_dispatch_grads,
    main=("x", "y"),
    differentiable=("x", "gates"),
    parts=_finite,
)
PERMUTE = Family(
    "moe_permute",
    run=lambda **arguments: pk.moe_permute(**arguments)._asdict(),
    reference=lambda **arguments: PermuteResult(*reference.moe_permute(**arguments))._asdict(),
    reference_grads=_permute_grads,
    main=("x", "y"),
    differentiable=("x",),
)
COMBINE = Family(
    "moe_combine",
    run=lambda y, rows, weights=None: {"out": pk.moe_combine(y, weights, rows)},
    reference=lambda y, rows, weights=None: {"out": reference.moe_combine(y, weights, rows)},
    reference_grads=_combine_grads,
    main=("y", "out"),
    differentiable=("y", "weights"),
)


def dispatch(
    tokens: int,
    experts: int,
    width: int,
    k: int,
    capacity: int | None = None,
    bias: bool = False,
    edit: Callable[[Array], Array] = lambda gates: gates,
) -> Builder:
    def build(random: np.random.Generator) -> Arguments:
        x, gates = random.normal(size=(tokens, width)), random.normal(size=(tokens, experts))
        arguments = {"x": x, "gates": edit(gates), "k": k, "capacity": capacity}
        return arguments | ({"bias": random.normal(size=experts)} if bias else {})

    return build


def permute(tokens: int, experts: int, width: int, k: int, capacity: int | None = None) -> Builder:
    """With choices of -1, and with experts that a token names twice."""
    return lambda random: {
        "x": random.normal(size=(tokens, width)),
        "experts": random.integers(-1, experts, (tokens, k)),
        "num_experts": experts,
        "capacity": capacity,
    }


def combine(tokens: int, k: int, width: int, spare: int = 5, weighted: bool = True) -> Builder:
    """Rows that no choice names, and the weights of dropped choices, are NaN."""

    def build(random: np.random.Generator) -> Arguments:
        count = tokens * k + spare
        rows = random.permutation(count)[: tokens * k].reshape(tokens, k).astype(np.int32)
        rows[random.random(rows.shape) < 0.2] = -1
        y = np.full((count, width), np.nan)
        y[rows[rows >= 0]] = random.normal(size=((rows >= 0).sum(), width))
        weights = np.where(rows < 0, np.nan, random.normal(size=rows.shape).round(1))
        return {"y": y, "rows": rows} | ({"weights": weights} if weighted else {})

    return build


def _degenerate(gates: Array) -> Array:
    gates[0], gates[1], gates[2], gates[3] = np.nan, -np.inf, 0.5, np.inf
    gates[4, ::2], gates[5, 1:], gates[6, :-1] = np.nan, -np.inf, np.nan
    gates[7, ::2], gates[7, 1::2] = -0.0, 0.0
    gates[8, :3], gates[8, 3:] = np.nan, -np.inf
    return gates


def _skewed(gates: Array) -> Array:
    gates[:, -1] += 100
    return gates


CASES = (
    Case(DISPATCH, "dropless", dispatch(50, 8, 32, 2), everywhere=True),
    Case(DISPATCH, "capacity and bias", dispatch(50, 8, 32, 3, 14, bias=True), everywhere=True),
    Case(DISPATCH, "only y is used", dispatch(9, 4, 8, 2, 3), everywhere=True, unused=["weights"]),
    Case(DISPATCH, "only weights are used", dispatch(9, 4, 8, 2), unused=["y"]),
    Case(DISPATCH, "ties", dispatch(200, 70, 8, 5, edit=np.round)),
    Case(DISPATCH, "ties with a capacity", dispatch(200, 70, 8, 5, 9, edit=np.round)),
    Case(DISPATCH, "NaN and infinite gates", dispatch(12, 40, 8, 4, edit=_degenerate)),
    Case(DISPATCH, "gates below -1", dispatch(20, 6, 8, 2, edit=lambda gates: gates - 10)),
    Case(DISPATCH, "one expert takes all", dispatch(700, 5, 4, 2, 300, edit=_skewed)),
    Case(DISPATCH, "1024 experts", dispatch(300, 1024, 12, 8, bias=True)),
    Case(DISPATCH, "1000 experts with a capacity", dispatch(300, 1000, 12, 8, 2)),
    Case(DISPATCH, "every expert is chosen", dispatch(30, 100, 7, 100)),
    Case(DISPATCH, "one expert", dispatch(33, 1, 1, 1)),
    Case(DISPATCH, "many tokens", dispatch(23_001, 130, 4, 3), dtypes=["float32"]),
    Case(
        DISPATCH,
        "many tokens with a capacity",
        dispatch(23_001, 130, 4, 3, 520),
        dtypes=["bfloat16"],
    ),
    Case(DISPATCH, "wide", dispatch(5, 4, 7170, 2, 4)),
    Case(DISPATCH, "no capacity at all", dispatch(6, 4, 8, 2, 0)),
    Case(DISPATCH, "no tokens", dispatch(0, 4, 8, 2, 3), everywhere=True),
    Case(DISPATCH, "no width", dispatch(6, 4, 0, 2)),
    Case(PERMUTE, "dropless", permute(40, 6, 16, 3), everywhere=True),
    Case(PERMUTE, "capacity", permute(40, 6, 12, 3, 15), everywhere=True),
    Case(PERMUTE, "mostly idle experts", permute(3, 1024, 7, 2)),
    Case(PERMUTE, "many tokens", permute(5000, 3, 2, 2, 2500)),
    Case(PERMUTE, "no choices", permute(4, 3, 8, 0, 2)),
    Case(PERMUTE, "no tokens", permute(0, 3, 8, 2)),
    Case(COMBINE, "weighted", combine(30, 3, 32), everywhere=True),
    Case(COMBINE, "unweighted", combine(30, 2, 24, weighted=False), everywhere=True),
    Case(COMBINE, "width of 7", combine(17, 5, 7)),
    Case(COMBINE, "width of 12", combine(17, 1, 12, spare=300)),
    Case(COMBINE, "wide", combine(4, 9, 4104)),
    Case(COMBINE, "many choices", combine(3, 70, 16)),
    Case(COMBINE, "no choices", combine(4, 0, 8)),
    Case(COMBINE, "no tokens", combine(0, 2, 8)),
    Case(COMBINE, "no rows", combine(0, 2, 8, spare=0)),
    Case(COMBINE, "no width", combine(4, 2, 0)),
)
