from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern._operator import Array
from polykern.ops.wkv import reference

_INPUTS = ("time_decay", "time_first", "k", "v", "state")


def _reference_grads(grads: Named, **arguments: Any) -> Named:
    results = reference.wkv_grads(grads["y"], grads["state"], **arguments)
    return dict(zip(_INPUTS, results, strict=True))


def _parts(name: str, output: Array) -> Named:
    """A state is its mean and its log weight. How those are spread over a, b and p is free."""
    if name != "state":
        return {name: output}
    a, b, p = np.moveaxis(output, 1, 0)
    weight = np.where(b == 0, 1, b)
    return {"state mean": a / weight, "state log weight": np.where(b == 0, 0, p) + np.log(weight)}


WKV = Family(
    "wkv",
    run=lambda **arguments: pk.wkv(**arguments)._asdict(),
    reference=lambda **arguments: dict(
        zip(("y", "state"), reference.wkv(**arguments), strict=True)
    ),
    reference_grads=_reference_grads,
    main=("k", "v", "y"),
    differentiable=_INPUTS,
    parts=_parts,
)


def inputs(
    *shape: int,
    state: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    valid: Sequence[Sequence[int]] | None = None,
    decay: tuple[float, float] = (-5.0, 2.0),
    key_scale: float = 1.0,
    key_shift: float = 0.0,
    edit: Callable[[Arguments], None] = lambda arguments: None,
) -> Callable[[np.random.Generator], Arguments]:
    def build(random: np.random.Generator) -> Arguments:
        channels = shape[-1]
        arguments: Arguments = {
            "time_decay": random.uniform(*decay, channels),
            "time_first": random.normal(size=channels),
            "k": random.normal(key_shift, key_scale, shape),
            "v": random.normal(size=shape),
        }
        if cu_seqlens is not None:
            arguments["cu_seqlens"] = np.array(cu_seqlens, np.int32)
        if valid is not None:
            arguments["valid"] = np.array(valid, np.int64)
        if state:
            size = (shape[0] if cu_seqlens is None else len(cu_seqlens) - 1, channels)
            parts = random.normal(size=size), random.uniform(1, 5, size), random.normal(1, 2, size)
            arguments["state"] = np.stack(parts, axis=1)
        edit(arguments)
        return arguments

    return build


def _empty_some_states(arguments: Arguments) -> None:
    arguments["state"][0] = 0
    arguments["state"][1, 1, ::2] = 0
    arguments["state"][2] = [[0], [0], [-1e38]]


def _mask_keys(arguments: Arguments) -> None:
    arguments["k"][:, 3::5] = -np.inf
    arguments["k"][:, 10:150] = -np.inf


def _spike_keys(arguments: Arguments) -> None:
    arguments["k"][:, 5, ::2] = 1e30
    arguments["k"][:, 0, 1::4] = -1e30


def _tie_keys(arguments: Arguments) -> None:
    """Keys that fall at the rate of the decay all weigh the same, so rounding picks the leader."""
    steps = np.arange(arguments["k"].shape[1])[:, None]
    arguments["k"][:] = -np.exp(arguments["time_decay"]) * steps


def _total_decay(arguments: Arguments) -> None:
    arguments["time_decay"][::3] = 100
    arguments["time_decay"][1::6] = -100


def _strong_bonus(arguments: Arguments) -> None:
    arguments["time_first"][::3] = 200
    arguments["time_first"][1::3] = -200


def _poison_padding(arguments: Arguments) -> None:
    for name in ("k", "v"):
        if "valid" in arguments:
            for row, (begin, end) in zip(arguments[name], arguments["valid"], strict=True):
                row[:begin] = row[end:] = np.nan
        else:
            arguments[name][..., arguments["cu_seqlens"][-1] :, :] = np.nan


_OFFSETS = (0, 0, 5, 5, 6, 16, 32, 33, 64, 128, 400, 1500, 1500, 1531)
_BOUNDS = ((0, 300), (17, 300), (0, 130), (128, 256), (40, 40), (299, 300), (70, 75))
_MANY = np.cumsum([0, *(n % 7 for n in range(300))]).tolist()
_WIDE = ("float32", "bfloat16", "float64")

CASES = (
    Case(WKV, "plain", inputs(2, 150, 40), everywhere=True, unused=["state"]),
    Case(WKV, "state", inputs(3, 70, 24, state=True), everywhere=True),
    Case(WKV, "one step", inputs(5, 1, 48), unused=["state"]),
    Case(WKV, "one step with state", inputs(5, 1, 48, state=True)),
    Case(WKV, "three steps", inputs(2, 3, 7, state=True)),
    Case(WKV, "only the state is used", inputs(2, 200, 12, state=True), unused=["y"]),
    Case(WKV, "whole tiles", inputs(2, 256, 64, state=True)),
    Case(WKV, "ragged", inputs(3, 4097, 33, state=True)),
    Case(WKV, "one channel", inputs(2, 129, 1, state=True, decay=(-3, -2))),
    Case(WKV, "wide", inputs(1, 20, 1100, state=True)),
    Case(WKV, "long memory", inputs(1, 16384, 8, state=True, decay=(-12, -6))),
    Case(WKV, "strong decay", inputs(2, 100, 16, state=True, decay=(1.5, 4))),
    Case(WKV, "total decay and none", inputs(2, 300, 24, state=True, edit=_total_decay)),
    Case(WKV, "strong bonus", inputs(2, 100, 24, edit=_strong_bonus)),
    Case(WKV, "large keys", inputs(2, 300, 64, key_scale=30), unused=["state"]),
    Case(
        WKV, "keys near 10000", inputs(2, 1200, 16, key_shift=1e4, decay=(-9, 0)), unused=["state"]
    ),
    Case(WKV, "keys near -10000", inputs(2, 200, 16, key_shift=-1e4), unused=["state"]),
    Case(WKV, "keys of 1e30", inputs(2, 300, 16, edit=_spike_keys), unused=["state"], dtypes=_WIDE),
    Case(WKV, "tied keys", inputs(2, 400, 32, decay=(-5, -3), edit=_tie_keys), unused=["state"]),
    Case(WKV, "keys of -inf", inputs(2, 300, 16, edit=_mask_keys, decay=(-6, -2))),
    Case(WKV, "empty states", inputs(3, 40, 16, state=True, edit=_empty_some_states)),
    Case(
        WKV,
        "packed",
        inputs(1600, 20, state=True, cu_seqlens=_OFFSETS, edit=_poison_padding),
        everywhere=True,
    ),
    Case(WKV, "packed in a row", inputs(1, 1531, 36, cu_seqlens=_OFFSETS)),
    Case(WKV, "packed and short", inputs(_MANY[-1], 8, state=True, cu_seqlens=_MANY)),
    Case(WKV, "packed and empty", inputs(9, 8, state=True, cu_seqlens=(0, 0, 0))),
    Case(WKV, "packed without tokens", inputs(0, 8, state=True, cu_seqlens=(0, 0, 0))),
    Case(WKV, "packed without sequences", inputs(70, 8, cu_seqlens=(0,))),
    Case(
        WKV,
        "padded",
        inputs(7, 300, 20, state=True, valid=_BOUNDS, edit=_poison_padding),
        everywhere=True,
    ),
    Case(WKV, "padded without state", inputs(7, 300, 4, valid=_BOUNDS)),
    Case(WKV, "no steps", inputs(2, 0, 8, state=True), everywhere=True),
    Case(WKV, "no rows", inputs(0, 5, 8, state=True)),
    Case(WKV, "no channels", inputs(2, 200, 0, state=True)),
)
