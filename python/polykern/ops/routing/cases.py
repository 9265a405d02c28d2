from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family
from polykern._operator import Array
from polykern.ops.routing import RouteResult, reference

ROUTE = Family(
    "moe_route",
    run=lambda **arguments: pk.moe_route(**arguments)._asdict(),
    reference=lambda **arguments: RouteResult(*reference.moe_route(**arguments))._asdict(),
    reference_grads=lambda grads, **arguments: {
        "logits": reference.moe_route_grads(grads["weights"], **arguments)
    },
    main=("logits",),
    differentiable=("logits",),
)
DEEPSEEK_V3: Arguments = {"scoring": "sigmoid", "bias": True, "normalize": True, "scale": 2.5}


def route(
    tokens: int,
    count: int,
    k: int,
    bias: bool = False,
    edit: Callable[[Array], Array] = lambda logits: logits,
    **options: Any,
) -> Callable[[np.random.Generator], Arguments]:
    def build(random: np.random.Generator) -> Arguments:
        arguments = {"logits": edit(random.normal(size=(tokens, count))), "k": k} | options
        return arguments | ({"bias": random.normal(0, 0.1, count)} if bias else {})

    return build


def _far_apart(logits: Array) -> Array:
    """The scores round to 0 or 1, and the logits must still decide the order."""
    logits[::2] *= 200
    logits[1::4, ::2] = -np.inf
    return logits


CASES = (
    Case(ROUTE, "softmax", route(30, 16, 4), everywhere=True),
    Case(
        ROUTE,
        "DeepSeek-V3",
        route(30, 256, 8, groups=8, top_groups=4, **DEEPSEEK_V3),
        everywhere=True,
    ),
    Case(ROUTE, "Qwen3", route(50, 128, 8, normalize=True)),
    Case(ROUTE, "Kimi", route(50, 384, 8, **DEEPSEEK_V3)),
    Case(ROUTE, "DeepSeek-V2", route(50, 160, 6, groups=8, top_groups=3, group_k=1, scale=16.0)),
    Case(ROUTE, "sigmoid", route(50, 70, 3, scoring="sigmoid")),
    Case(ROUTE, "softmax with a bias", route(50, 33, 5, bias=True, normalize=True)),
    Case(ROUTE, "ties", route(50, 70, 9, edit=np.round)),
    Case(ROUTE, "tied groups", route(50, 24, 5, edit=np.round, groups=6, top_groups=2)),
    Case(ROUTE, "groups of one", route(20, 200, 3, groups=200, top_groups=70, **DEEPSEEK_V3)),
    Case(ROUTE, "whole groups", route(20, 21, 14, groups=3, top_groups=2, **DEEPSEEK_V3)),
    Case(ROUTE, "far apart", route(20, 40, 4, edit=_far_apart, normalize=True)),
    Case(ROUTE, "far apart, sigmoid", route(20, 40, 4, edit=_far_apart, scoring="sigmoid")),
    Case(ROUTE, "1024 experts", route(9, 1024, 10, groups=2, top_groups=1, **DEEPSEEK_V3)),
    Case(ROUTE, "every expert is chosen", route(9, 100, 100)),
    Case(ROUTE, "one expert", route(9, 1, 1, scoring="sigmoid")),
    Case(ROUTE, "many tokens", route(5000, 8, 2, normalize=True), dtypes=["float32"]),
    Case(ROUTE, "no tokens", route(0, 8, 2)),
)
