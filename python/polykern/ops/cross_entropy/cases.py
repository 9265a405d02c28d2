from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import DTYPES, Arguments, Case, Family, Named
from polykern._operator import Array
from polykern.ops.cross_entropy import reference

_Build = Callable[[np.random.Generator], Arguments]


def _family(
    function: Callable[..., Any],
    definition: Callable[..., Array],
    gradients: Callable[..., Named],
    *floats: str,
) -> Family:
    """A scalar loss is compared as a vector, since OneFlow takes no gradient without axes."""

    def named(loss: Any) -> Named:
        return {"loss": loss if len(loss.shape) else loss.reshape([1])}

    def grads(given: Named, **arguments: Any) -> Named:
        per_token = arguments.get("reduction") == "none" and arguments["labels"].ndim
        return gradients(given["loss"] if per_token else given["loss"][0], **arguments)

    return Family(
        function.__name__,
        lambda **arguments: named(function(**arguments)),
        lambda **arguments: named(definition(**arguments)),
        grads,
        main=floats[:2],
        differentiable=floats,
    )


CROSS_ENTROPY = _family(
    pk.cross_entropy,
    reference.cross_entropy,
    lambda grad, **arguments: {"logits": reference.cross_entropy_grads(grad, **arguments)},
    "logits",
)
LINEAR = _family(
    pk.linear_cross_entropy,
    reference.linear_cross_entropy,
    reference.linear_cross_entropy_grads,
    "x",
    "weight",
    "bias",
)


def _labelled(
    random: np.random.Generator, rows: Array, classes: int, ignored: float, options: Arguments
) -> Arguments:
    """Ignored tokens' rows become NaN."""
    dropped = random.random(rows.shape[:-1]) < ignored
    rows[dropped] = np.nan
    labels = random.integers(0, classes, rows.shape[:-1])
    return options | {"labels": np.where(dropped, options.get("ignore_index", -100), labels)}


def logits(*shape: int, size: float = 2.0, ignored: float = 0.2, **options: Any) -> _Build:
    def build(random: np.random.Generator) -> Arguments:
        values = random.normal(0, size, shape)
        return {"logits": values, **_labelled(random, values, shape[-1], ignored, options)}

    return build


def layer(
    tokens: Sequence[int],
    classes: int,
    width: int,
    bias: bool = False,
    ignored: float = 0.2,
    shift: float = 0.0,
    **options: Any,
) -> _Build:
    """`shift` is added to all logits, through the first channel."""

    def build(random: np.random.Generator) -> Arguments:
        x, weight = (
            random.normal(size=(*tokens, width)),
            random.normal(0, 2, (classes, width)) / max(width, 1) ** 0.5,
        )
        if shift:
            x[..., 0], weight[:, 0] = shift, 1
        arguments = {"x": x, "weight": weight, **_labelled(random, x, classes, ignored, options)}
        return arguments | ({"bias": random.normal(size=classes)} if bias else {})

    return build


def _masked(build: _Build, name: str) -> _Build:
    """Classes that no token has get logits of -inf."""

    def masked(random: np.random.Generator) -> Arguments:
        arguments = build(random)
        arguments[name][..., np.setdiff1d(np.arange(200), arguments["labels"])] = -np.inf
        return arguments

    return masked


def _sure(build: _Build) -> _Build:
    def sure(random: np.random.Generator) -> Arguments:
        arguments = build(random)
        return arguments | {"x": 3 * arguments["weight"][arguments["labels"]]}

    return sure


_OPTIONS: dict[str, Arguments] = {
    "sum": {"reduction": "sum"},
    "smoothing": {"label_smoothing": 0.1},
    "softcap": {"softcap": 3.0},
    "scale": {"logit_scale": -0.5},
    "z loss": {"z_loss": 0.01},
    "a class is ignored": {"ignore_index": 3},
    "all options": {
        "reduction": "none",
        "label_smoothing": 0.2,
        "softcap": 5.0,
        "logit_scale": 1.5,
        "z_loss": 0.01,
    },
    "all ignored": {"ignored": 1.0},
}

CASES = (
    Case(CROSS_ENTROPY, "plain", logits(2, 9, 72), everywhere=True),
    Case(CROSS_ENTROPY, "for each token", logits(2, 9, 51, reduction="none"), everywhere=True),
    *(Case(CROSS_ENTROPY, name, logits(17, 301, **options)) for name, options in _OPTIONS.items()),
    *(
        Case(CROSS_ENTROPY, f"{list(shape)}", logits(*shape, reduction="sum"))
        for shape in [(1, 7), (3000, 10), (40, 1), (5, 50257), (3, 140000), (0, 8)]
    ),
    Case(CROSS_ENTROPY, "huge logits", logits(9, 300, size=1e20), dtypes=("float32", "bfloat16")),
    Case(CROSS_ENTROPY, "logits of -inf", _masked(logits(9, 300), "logits")),
    Case(LINEAR, "plain", layer((2, 9), 72, 32), everywhere=True),
    Case(
        LINEAR,
        "for each token",
        layer((2, 9), 51, 24, bias=True, reduction="none"),
        everywhere=True,
    ),
    *(
        Case(LINEAR, name, layer((70,), 301, 64, bias=True, **options))
        for name, options in _OPTIONS.items()
    ),
    *(
        Case(
            LINEAR,
            f"{tokens} by {classes} by {width}",
            layer((tokens,), classes, width, bias=True, ignored=ignored, reduction="sum"),
        )
        for tokens, classes, width, ignored in [
            (1, 7, 12, 0),
            (300, 5001, 264, 0.2),
            (17, 130, 7, 0.2),
            (7000, 20, 9, 0),
            (13000, 72, 16, 0.1),
            (13000, 24, 16, 0.9),
            (0, 8, 8, 0),
            (5, 8, 0, 0),
        ]
    ),
    Case(
        LINEAR,
        "logits near 100",
        layer((40,), 320, 64, shift=100.0, reduction="sum"),
        dtypes=DTYPES[1:],
    ),
    *(
        Case(LINEAR, f"{name} without a bias", layer((70,), 301, 64, **_OPTIONS[name]))
        for name in ("scale", "a class is ignored", "all ignored")
    ),
    Case(LINEAR, "chunks without a bias", layer((13000,), 72, 9, ignored=0.4, reduction="none")),
    Case(LINEAR, "losses near 40", layer((70,), 301, 64, logit_scale=4.0, reduction="none")),
    Case(LINEAR, "losses past 88", layer((70,), 301, 64, logit_scale=25.0, reduction="none")),
    Case(LINEAR, "sure of every label", _sure(layer((70,), 301, 64, ignored=0, reduction="sum"))),
    Case(LINEAR, "2048 classes", layer((9,), 2048, 16)),
    Case(
        LINEAR,
        "many classes",
        layer((9,), 110_003, 16, reduction="none", logit_scale=1.5, z_loss=0.01),
    ),
    Case(LINEAR, "logits near -100", layer((9,), 2050, 16, shift=-100.0), dtypes=DTYPES[1:]),
    Case(LINEAR, "biases of -inf", _masked(layer((9,), 300, 32, bias=True), "bias")),
)
