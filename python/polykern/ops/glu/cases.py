from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family
from polykern.ops.glu import ACTIVATIONS, reference

GLU = Family(
    "glu",
    lambda **arguments: {"out": pk.glu(**arguments)},
    lambda **arguments: {"out": reference.glu(**arguments)},
    lambda grads, **arguments: reference.glu_grads(grads["out"], **arguments),
    main=("gate", "up", "out"),
    differentiable=("gate", "up"),
)


def inputs(
    *shape: int, fused: bool = False, size: float = 2.0, **options: Any
) -> Callable[[np.random.Generator], Arguments]:
    def build(random: np.random.Generator) -> Arguments:
        gate, up = random.normal(0, size, shape), random.normal(size=shape)
        return options | (
            {"gate": np.concatenate([gate, up], -1)} if fused else {"gate": gate, "up": up}
        )

    return build


CASES = (
    Case(GLU, "plain", inputs(2, 5, 64), everywhere=True),
    Case(
        GLU, "in one tensor", inputs(2, 5, 48, fused=True, activation="gelu_tanh"), everywhere=True
    ),
    *(Case(GLU, f"{name}", inputs(9, 520, activation=name)) for name in ACTIVATIONS),
    *(
        Case(
            GLU,
            f"{name} of huge gates",
            inputs(9, 40, size=1e15, activation=name),
            dtypes=("float32", "bfloat16"),
        )
        for name in ACTIVATIONS
    ),
    *(
        Case(GLU, f"{list(shape)}, {'one' if fused else 'two'}", inputs(*shape, fused=fused))
        for shape in [(7,), (300, 12), (70, 3000), (0, 8), (3, 0)]
        for fused in (False, True)
    ),
)
