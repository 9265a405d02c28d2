from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named, copy_of
from polykern.ops.causal_conv1d import reference

_OUTPUTS = ("y", "final_state")


def _decode(state: Any, **arguments: Any) -> Named:
    pool = copy_of(state)
    return {"y": pk.causal_conv1d_decode(state=pool, **arguments), "state": pool}


CONVOLUTION = Family(
    "causal_conv1d",
    lambda **arguments: pk.causal_conv1d(**arguments, output_final_state=True)._asdict(),
    lambda **arguments: dict(zip(_OUTPUTS, reference.causal_conv1d(**arguments), strict=True)),
    lambda grads, **arguments: reference.causal_conv1d_grads(
        grads["y"], grads["final_state"], **arguments
    ),
    main=("x", "weight", "initial_state", *_OUTPUTS),
    differentiable=("x", "weight", "bias", "initial_state"),
)
DECODE = Family(
    "causal_conv1d_decode",
    _decode,
    lambda **arguments: dict(
        zip(("y", "state"), reference.causal_conv1d_decode(**arguments), strict=True)
    ),
    lambda grads, **arguments: {},
    main=("x", "state", "y"),
    differentiable=(),
)


def inputs(
    *shape: int,
    width: int = 4,
    bias: bool = True,
    state: bool = False,
    pool: int | None = None,
    spare: int = 0,
    activation: str | None = "silu",
    **indices: Any,
) -> Callable[[np.random.Generator], Arguments]:
    """`pool` is the number of states to decode from, with `spare` more steps. Padding holds NaN."""

    def build(random: np.random.Generator) -> Arguments:
        channels, x = shape[-1], random.normal(size=shape)
        arguments: Arguments = {
            name: np.array(values, np.int32) for name, values in indices.items()
        }
        arguments |= {
            "x": x,
            "weight": random.normal(0, 0.5, (channels, width)),
            "activation": activation,
        }
        count = len(indices["cu_seqlens"]) - 1 if "cu_seqlens" in indices else shape[0]
        if "cu_seqlens" in indices:
            x[..., indices["cu_seqlens"][-1] :, :] = np.nan
        for row, (first, end) in enumerate(indices.get("valid", ())):
            x[row, :first] = x[row, end:] = np.nan
        if bias:
            arguments["bias"] = random.normal(size=channels)
        if state:
            arguments["initial_state"] = random.normal(size=(count, width - 1, channels))
        if pool is not None:
            arguments["state"] = random.normal(size=(pool, width - 1 + spare, channels))
        return arguments

    return build


_PACKED = [0, 0, 1, 3, 40, 40, 41, 45, 300]

CASES = (
    Case(CONVOLUTION, "plain", inputs(2, 37, 24), everywhere=True),
    Case(CONVOLUTION, "state", inputs(2, 19, 16, state=True), everywhere=True),
    Case(CONVOLUTION, "packed", inputs(305, 16, state=True, cu_seqlens=_PACKED), everywhere=True),
    Case(
        CONVOLUTION,
        "padded",
        inputs(4, 70, 8, state=True, valid=[(0, 70), (50, 70), (3, 5), (9, 9)]),
        everywhere=True,
    ),
    Case(CONVOLUTION, "packed in one row", inputs(1, 300, 12, bias=False, cu_seqlens=_PACKED)),
    Case(CONVOLUTION, "only empty sequences", inputs(5, 8, state=True, cu_seqlens=[0, 0, 0])),
    Case(CONVOLUTION, "the state is unused", inputs(2, 9, 8), unused=["final_state"]),
    Case(CONVOLUTION, "no activation", inputs(2, 70, 32, activation=None, state=True)),
    *(
        Case(
            CONVOLUTION,
            f"width {width}, {channels} channels",
            inputs(305, channels, width=width, state=True, cu_seqlens=_PACKED),
        )
        for width in (1, 2, 3, 5, 8)
        for channels in (7, 12)
    ),
    *(
        Case(CONVOLUTION, f"{list(shape)}", inputs(*shape, state=True))
        for shape in [
            (3, 1, 33),
            (1, 4097, 33),
            (2, 700, 1040),
            (3000, 3, 8),
            (2, 0, 8),
            (0, 5, 8),
            (2, 5, 0),
        ]
    ),
    Case(DECODE, "one token", inputs(3, 1, 24, pool=3), everywhere=True),
    Case(DECODE, "pool", inputs(4, 2, 300, pool=6, state_indices=[5, -1, 0, 2]), everywhere=True),
    Case(
        DECODE,
        "packed",
        inputs(45, 12, width=5, pool=6, state_indices=[3, -1, 0, 1], cu_seqlens=[0, 1, 4, 4, 43]),
        everywhere=True,
    ),
    Case(DECODE, "longer states", inputs(3, 2, 16, pool=3, spare=7)),
    Case(DECODE, "width 1, a longer state", inputs(3, 1, 8, width=1, pool=3, spare=1)),
    Case(DECODE, "width 1", inputs(3, 1, 8, width=1, pool=3, activation=None)),
)
