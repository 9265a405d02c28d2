from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import DTYPES, Arguments, Case, Family, Named
from polykern._operator import Array
from polykern.ops.batch_norm import reference

_RUNNING = ("running_mean", "running_var")
_NO_RUNNING: Arguments = dict.fromkeys(_RUNNING)


def _named(y: Any, *running: Any) -> Named:
    return {"y": y} | {name: x for name, x in zip(_RUNNING, running, strict=True) if x is not None}


def _run(x: Any, running_mean: Any = None, running_var: Any = None, **options: Any) -> Named:
    # Copies, so that a case can be run again on the same arguments.
    running = [None if old is None else old * 1 for old in (running_mean, running_var)]
    return _named(pk.batch_norm(x, running[0], running[1], **options), *running)


def _reference(**arguments: Any) -> Named:
    return _named(*reference.batch_norm(**_NO_RUNNING | arguments))


def _reference_grads(
    grads: Named, bias: Any = None, momentum: float = 0, **arguments: Any
) -> Named:
    results = reference.batch_norm_grads(grads["y"], **_NO_RUNNING | arguments)
    return dict(zip(("x", "weight", "bias"), results, strict=True))


BATCH_NORM = Family(
    "batch_norm",
    _run,
    _reference,
    _reference_grads,
    main=("x", "y"),
    differentiable=("x", "weight", "bias"),
    constant=_RUNNING,
)


def inputs(
    *shape: int,
    channel_axis: int = 1,
    training: bool = True,
    without: tuple[str, ...] = (),
    edit: Callable[[Array], Array] = lambda x: x,
    **options: float,
) -> Callable[[np.random.Generator], Arguments]:
    def build(random: np.random.Generator) -> Arguments:
        channels = shape[channel_axis]
        by_channel = [
            size if axis == channel_axis % len(shape) else 1 for axis, size in enumerate(shape)
        ]
        x = random.normal(random.normal(size=by_channel), random.uniform(0.5, 2, by_channel), shape)
        arguments = {
            "x": edit(x),
            "running_mean": edit(random.normal(size=channels)),
            "running_var": random.uniform(0.5, 2, channels),
            "weight": random.normal(size=channels),
            "bias": random.normal(size=channels),
            "training": training,
            "channel_axis": channel_axis,
        }
        return {name: value for name, value in arguments.items() if name not in without} | options

    return build


def _both_layouts(
    name: str,
    batch: int,
    channels: int,
    *rest: int,
    everywhere: bool = False,
    dtypes: tuple[str, ...] = DTYPES,
    **options: Any,
) -> list[Case]:
    builders = {
        "channels first": inputs(batch, channels, *rest, **options),
        "channels last": inputs(batch, *rest, channels, channel_axis=-1, **options),
    }
    return [
        Case(BATCH_NORM, f"{name}, {layout}", build, everywhere=everywhere, dtypes=dtypes)
        for layout, build in builders.items()
    ]


def _outlier_first(x: Array) -> Array:
    x.flat[0] = 3000
    return x


_ALL = (*_RUNNING, "weight", "bias")

CASES = (
    *_both_layouts("training", 4, 16, 6, 8, everywhere=True, momentum=0.3),
    *_both_layouts("evaluation", 4, 16, 6, 8, everywhere=True, training=False, eps=1e-2),
    *_both_layouts("bare", 3, 5, 11, everywhere=True, without=_ALL),
    *_both_layouts("bare evaluation", 3, 5, 11, training=False, without=("weight", "bias")),
    *_both_layouts("bias alone", 3, 8, 16, without=("weight",)),
    *_both_layouts("five dimensions", 2, 12, 3, 5, 7),
    *_both_layouts("odd planes", 5, 33, 7, 7),
    *_both_layouts("tiny planes", 9, 40, 2, 2),
    *_both_layouts("many small planes", 600, 24, 7, 7),
    *_both_layouts("many tiny planes", 17, 5, 3),
    *_both_layouts("one channel", 3, 1, 50),
    *_both_layouts("one image", 1, 100, 9, 9),
    *_both_layouts("many channels", 3, 1100, 10),
    *_both_layouts("many channels in small planes", 11, 1030, 5, 5),
    *_both_layouts("many positions", 7, 3, 150, 151),
    *_both_layouts(
        "large mean", 8, 8, 40, 40, edit=lambda x: x + 1e4, dtypes=("float32", "float64")
    ),
    *_both_layouts("large mean in evaluation", 2, 8, 40, training=False, edit=lambda x: x + 1e4),
    *_both_layouts(
        "large values",
        8,
        8,
        40,
        40,
        edit=lambda x: x * 3000 + 20_000,
        dtypes=("float32", "bfloat16"),
    ),
    *_both_layouts("an outlier comes first", 8, 8, 40, 40, edit=_outlier_first),
    *_both_layouts("constant", 4, 8, 16, edit=lambda x: x * 0 + 3.25),
    *_both_layouts("no batch", 0, 4, 8),
    Case(BATCH_NORM, "tall", inputs(70_000, 3)),
    Case(BATCH_NORM, "wide", inputs(2, 70_000, eps=0.1)),
    Case(BATCH_NORM, "one value in evaluation", inputs(1, 7, training=False)),
    Case(BATCH_NORM, "channels in the middle", inputs(3, 4, 10, 9, channel_axis=2)),
    Case(BATCH_NORM, "channels outermost", inputs(6, 4, 10, channel_axis=0)),
    Case(BATCH_NORM, "no channels", inputs(3, 0, 10)),
)
