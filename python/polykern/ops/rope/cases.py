from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern.ops.norm.reference import norm, norm_grads
from polykern.ops.rope import reference

_TENSORS = ("q", "k", "v")


def _split(arguments: Arguments) -> tuple[Named, Arguments]:
    tensors = {name: arguments[name] for name in _TENSORS if name in arguments}
    return tensors, {name: value for name, value in arguments.items() if name not in tensors}


def _run(**arguments: Any) -> Named:
    tensors, options = _split(arguments)
    outputs = pk.rope(*tensors.values(), **options)
    return dict(zip(tensors, outputs if len(tensors) > 1 else [outputs], strict=True))


def _reference(**arguments: Any) -> Named:
    tensors, options = _split(arguments)
    return {name: reference.rope(x, **options) for name, x in tensors.items()}


def _reference_grads(grads: Named, **arguments: Any) -> Named:
    _, options = _split(arguments)
    return {name: reference.rope_grads(grad, **options) for name, grad in grads.items()}


ROPE = Family("rope", _run, _reference, _reference_grads, main=_TENSORS, differentiable=_TENSORS)


_WEIGHTS = tuple(f"{name}_weight" for name in _TENSORS)


def _norms(arguments: Arguments) -> tuple[dict[str, Arguments], Arguments]:
    """The arguments of each tensor's norm, and those of the rotation."""
    tensors, options = _split(arguments)
    shared = {"eps": options.pop("eps", 1e-6), "offset": options.pop("norm_offset", 0.0)}
    weights = {name: options.pop(f"{name}_weight", None) for name in _TENSORS}
    return {
        name: {"x": x, "weight": weights[name], **shared} for name, x in tensors.items()
    }, options


def _run_normed(**arguments: Any) -> Named:
    weights = [arguments.get(f"{name}_weight") for name in _split(arguments)[0]]
    return _run(
        **{name: x for name, x in arguments.items() if name not in _WEIGHTS}, norm_weights=weights
    )


def _normed_reference(**arguments: Any) -> Named:
    norms, options = _norms(arguments)
    return {name: reference.rope(norm(**own)["y"], **options) for name, own in norms.items()}


def _normed_grads(grads: Named, **arguments: Any) -> Named:
    norms, options = _norms(arguments)
    results: Named = {}
    for name, own in norms.items():
        found = norm_grads(reference.rope_grads(grads[name], **options), 0.0, **own)
        results |= {name: found["x"], f"{name}_weight": found["weight"]}
    return results


NORMED = Family(
    "rope",
    _run_normed,
    _normed_reference,
    _normed_grads,
    main=(*_TENSORS, "q_weight"),
    differentiable=_TENSORS + _WEIGHTS,
)


def normed(
    *sizes: Any, weights: str = "qk", **options: Any
) -> Callable[[np.random.Generator], Arguments]:
    def build(random: np.random.Generator) -> Arguments:
        arguments = inputs(*sizes, **options)(random)
        width = arguments["q"].shape[-1]
        return arguments | {
            f"{name}_weight": random.normal(size=width) for name in weights if name in arguments
        }

    return build


def inputs(
    tokens: Sequence[int],
    heads: Sequence[int],
    width: int,
    table: Sequence[int] | None = None,
    positions: Sequence[int] | None = None,
    position_range: tuple[int, int] = (0, 5000),
    **options: Any,
) -> Callable[[np.random.Generator], Arguments]:
    """`table` and `positions` are shapes. Tables are random, so that no two entries agree."""

    def build(random: np.random.Generator) -> Arguments:
        arguments: Arguments = {
            name: random.normal(size=(*tokens, count, width))
            for name, count in zip(_TENSORS, heads, strict=False)
        }
        if table is not None:
            arguments["cos"], arguments["sin"] = random.uniform(-1, 1, (2, *table))
        if positions is not None:
            low, high = position_range if table is None else (0, table[0])
            arguments["positions"] = random.integers(low, high, positions)
        return arguments | options

    return build


def _both_pairings(name: str, *sizes: Any, everywhere: bool = False, **options: Any) -> list[Case]:
    narrow = ("float32", "float16", "bfloat16")
    # Far out, a float64 reference is itself less exact than float64's tolerance.
    dtypes = narrow if "position_range" in options else (*narrow, "float64")
    return [
        Case(
            ROPE,
            f"{name}, {'interleaved' if interleaved else 'halves'}",
            inputs(*sizes, interleaved=interleaved, **options),
            everywhere=everywhere,
            dtypes=dtypes,
        )
        for interleaved in (False, True)
    ]


_NORMED_VARIANTS: list[tuple[str, tuple[Any, ...], Arguments]] = [
    ("three tensors", ((2, 5), (3, 1, 2), 32), {"weights": "qv", "norm_offset": 1.0}),
    ("partial", ((2, 6), (3, 2), 256, (6, 32)), {"rotary_dim": 64, "eps": 0.1}),
    ("odd", ((2, 6), (3, 1), 13), {"rotary_dim": 6}),
    ("heads of 96", ((2, 7), (5, 1), 96, (7, 32)), {"rotary_dim": 32}),
    ("nothing rotated", ((2, 3), (2,), 8), {"rotary_dim": 0}),
    ("packed", ((23,), (4, 2), 72, (40, 72), (23,)), {}),
    ("head of 9000", ((1, 3), (2,), 9008, (3, 9008)), {}),
]

CASES = (
    *_both_pairings("full table", (2, 19), (4, 2, 2), 64, (25, 64), everywhere=True),
    *_both_pairings("half table", (2, 19), (3, 1), 128, (19, 64), rotary_dim=128),
    *_both_pairings("table for each token", (3, 5), (2, 2), 32, (3, 5, 32)),
    *_both_pairings("table for each step", (3, 5), (2,), 32, (1, 5, 16), rotary_dim=32),
    *_both_pairings("positions", (3, 7), (2, 1), 48, (50, 48), (3, 7), everywhere=True),
    *_both_pairings("shared positions", (3, 7), (2,), 16, (50, 16), (7,)),
    *_both_pairings("generated", (2, 33), (3, 1), 128, base=5e5, everywhere=True),
    *_both_pairings(
        "far positions", (2, 9), (2,), 128, None, (2, 9), position_range=(2**20, 2**26)
    ),
    *_both_pairings("negative positions", (1, 9), (2,), 32, None, (9,), position_range=(-99, 0)),
    *_both_pairings("partial", (2, 6), (3, 2), 80, (6, 32), rotary_dim=32, everywhere=True),
    *_both_pairings("partial with a pack left", (2, 6), (3,), 40, (6, 8), rotary_dim=16),
    *_both_pairings("partial and odd", (2, 6), (3, 1), 13, rotary_dim=6),
    *_both_pairings("nothing rotated", (2, 3), (2,), 8, rotary_dim=0),
    *_both_pairings("packed", (23,), (4, 2), 32, (40, 32), (23,)),
    *_both_pairings("packed, table for each token", (23,), (4,), 32, (1, 23, 32)),
    *_both_pairings("head of 2", (2, 5), (3,), 2),
    *_both_pairings("head of 72", (2, 5), (3, 3), 72, (5, 72)),
    *_both_pairings("head of 100", (2, 5), (3, 3), 100, (5, 100)),
    *_both_pairings("head of 256", (2, 5), (3, 1), 256, (5, 256)),
    *_both_pairings("head of 5000", (1, 3), (2,), 5000, (3, 4400), rotary_dim=4400),
    *_both_pairings("head of 5000, generated", (1, 3), (1,), 5000),
    *_both_pairings("many heads", (1, 3), (300, 41), 64),
    *_both_pairings("many tokens", (3, 701), (2, 1), 32, (701, 32)),
    *_both_pairings("no heads in k", (2, 3), (2, 0, 1), 16),
    Case(ROPE, "q is unused", inputs((2, 4), (2, 1, 1), 16), everywhere=True, unused=["q", "v"]),
    Case(ROPE, "no tokens", inputs((2, 0), (2, 1), 16, (0, 16)), everywhere=True),
    Case(ROPE, "no rows", inputs((0, 4), (2,), 16)),
    Case(NORMED, "head norm", normed((2, 9), (4, 2), 64, (2, 9, 64)), everywhere=True),
    Case(
        NORMED, "head norm, k is unused", normed((2, 3), (2, 1), 16), everywhere=True, unused=["k"]
    ),
    Case(NORMED, "head norm, no tokens", normed((2, 0), (2, 1), 16)),
    Case(NORMED, "head norm, no heads in k", normed((2, 3), (2, 0), 16)),
    Case(NORMED, "head norm, many tokens", normed((3, 701), (9, 2), 128, (701, 128))),
    *(
        Case(
            NORMED,
            f"head norm, {name}, {'interleaved' if interleaved else 'halves'}",
            normed(*sizes, interleaved=interleaved, **options),
        )
        for interleaved in (False, True)
        for name, sizes, options in _NORMED_VARIANTS
    ),
)
