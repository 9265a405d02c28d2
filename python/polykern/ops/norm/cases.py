from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern.ops.norm import reference


def _family(function: Callable[..., Any], extra: str, wide: bool) -> Family:
    """With `wide`, the residual is float32."""
    centered = function is pk.layer_norm

    def run(**arguments: Any) -> Named:
        result = function(**arguments)
        return (
            {"y": result}
            if arguments.get("residual") is None
            else {"y": result[0], "total": result[1]}
        )

    return Family(
        function.__name__,
        run,
        lambda **arguments: reference.norm(**arguments, centered=centered),
        lambda grads, **arguments: reference.norm_grads(
            grads["y"], grads.get("total", 0.0), **arguments, centered=centered
        ),
        main=("x", "gate", "y") + ("weight", "bias", "residual", "total") * (not wide),
        differentiable=("x", "weight", "residual", extra),
    )


RMS, WIDE_RMS = (_family(pk.rms_norm, "gate", wide) for wide in (False, True))
LAYER, WIDE_LAYER = (_family(pk.layer_norm, "bias", wide) for wide in (False, True))


def inputs(
    *shape: int, given: str = "weight", mean: float = 0.0, spread: float = 1.0, **options: Any
) -> Callable[[np.random.Generator], Arguments]:
    """`given` names the optional tensors. The rows' sizes have a log deviation of `spread`."""

    def build(random: np.random.Generator) -> Arguments:
        sizes = np.exp(random.normal(0, spread, (*shape[:-1], 1)))
        shapes = {"weight": shape[-1:], "bias": shape[-1:], "residual": shape, "gate": shape}
        tensors = {name: random.normal(size=shapes[name]) for name in given.split()}
        return {"x": random.normal(mean, 1, shape) * sizes, **tensors, **options}

    return build


def _zero_rows(random: np.random.Generator) -> Arguments:
    arguments = inputs(6, 64, eps=1e-3)(random)
    arguments["x"][1::2] = 0
    return arguments


_SHAPES = [
    (7,),
    (300, 12),
    (33, 128),
    (5, 100),
    (70, 2304),
    (9, 4096),
    (3, 9000),
    (2, 20000),
    (40000, 16),
    (0, 8),
    (3, 0),
]

CASES = (
    Case(RMS, "plain", inputs(2, 5, 64), everywhere=True),
    Case(RMS, "residual", inputs(2, 5, 64, given="weight residual", offset=1.0), everywhere=True),
    Case(RMS, "gate", inputs(2, 5, 3, 32, given="weight gate"), everywhere=True),
    Case(
        WIDE_RMS, "wide residual", inputs(2, 5, 64, given="weight residual gate"), everywhere=True
    ),
    Case(RMS, "sigmoid gate", inputs(50, 128, given="weight gate", gate_activation="sigmoid")),
    Case(RMS, "no weight", inputs(5, 64, given="", offset=1.0)),
    Case(
        RMS, "total is unused", inputs(5, 64, given="residual"), unused=["total"], everywhere=True
    ),
    Case(RMS, "y is unused", inputs(5, 64, given="residual"), unused=["y"]),
    Case(RMS, "rows of zeros", _zero_rows),
    Case(RMS, "rows of any size", inputs(50, 64, spread=8), dtypes=("float32", "bfloat16")),
    Case(LAYER, "plain", inputs(2, 5, 64, given="weight bias"), everywhere=True),
    Case(LAYER, "residual", inputs(2, 5, 64, given="weight bias residual"), everywhere=True),
    Case(WIDE_LAYER, "wide residual", inputs(9, 1024, given="weight bias residual")),
    Case(LAYER, "no weight", inputs(5, 64, given="bias")),
    Case(
        LAYER,
        "a mean far from 0",
        inputs(9, 768, mean=3000, spread=0),
        dtypes=("float32", "float16"),
    ),
    *(
        Case(family, f"{list(shape)}, {given}", inputs(*shape, given=given))
        for shape in _SHAPES
        for family, given in [
            (RMS, "weight"),
            (WIDE_RMS, "residual weight"),
            (RMS, "weight gate"),
            (LAYER, "weight bias"),
        ]
    ),
)
