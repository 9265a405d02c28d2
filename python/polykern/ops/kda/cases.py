from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named
from polykern._operator import Tensor
from polykern.ops.kda import reference

_Edit = Callable[[Arguments, np.random.Generator], None]
_Build = Callable[[np.random.Generator], Arguments]
_TOKENS = ("q", "k", "v", "g", "beta")


def _decode(state: Tensor, **arguments: Any) -> Named:
    pool = state * 1
    return {"out": pk.kda_decode(state=pool, **arguments), "state": pool}


KDA = Family(
    "kda",
    run=lambda **arguments: pk.kda(**arguments, output_final_state=True)._asdict(),
    reference=lambda **arguments: dict(
        zip(("out", "final_state"), reference.kda(**arguments), strict=True)
    ),
    reference_grads=lambda grads, **arguments: reference.kda_grads(
        grads["out"], grads["final_state"], **arguments
    ),
    main=("q", "k", "v", "out"),
    differentiable=(*_TOKENS, "A_log", "dt_bias", "initial_state"),
)
# As in a model that is all one dtype, and that drops the final state.
_UNIFORM = replace(
    KDA,
    run=lambda **arguments: {"out": pk.kda(**arguments).out},
    reference=lambda **arguments: {"out": reference.kda(**arguments)[0]},
    reference_grads=lambda grads, **arguments: reference.kda_grads(grads["out"], 0, **arguments),
    main=(*_TOKENS, "out"),
)
DECODE = Family(
    "kda_decode",
    run=_decode,
    reference=lambda **arguments: dict(
        zip(("out", "state"), reference.kda_decode(**arguments), strict=True)
    ),
    reference_grads=lambda grads, **arguments: {},
    main=("q", "k", "v", "out"),
    differentiable=(),
)


def inputs(
    *tokens: int,
    heads: tuple[int, int] = (2, 2),
    sizes: tuple[int, int] = (32, 32),
    state: bool = True,
    gate: str = "log",
    gate_shift: float = -2.0,
    per_head: bool = False,
    l2norm: bool = True,
    cu_seqlens: Sequence[int] | None = None,
    valid: Sequence[Sequence[int]] | None = None,
    edits: Sequence[_Edit] = (),
    **options: object,
) -> _Build:
    def build(random: np.random.Generator, sizes: tuple[int, int] = sizes) -> Arguments:
        (query_heads, value_heads), (keys, values) = heads, sizes
        gates = (value_heads,) if per_head else (value_heads, keys)
        q, k = random.normal(size=(2, *tokens, query_heads, keys))
        arguments: Arguments = {
            "q": q,
            "k": k if l2norm else k / np.sqrt((k * k).sum(-1, keepdims=True)),
            "v": random.normal(size=(*tokens, value_heads, values)),
            "g": random.normal(gate_shift, 1, (*tokens, *gates)),
            "beta": random.uniform(size=(*tokens, value_heads)),
            "l2norm": l2norm,
            **options,
        }
        if gate == "log":
            arguments["g"] = -np.exp(arguments["g"])
        else:
            arguments |= {
                "gate": gate,
                "A_log": random.normal(0, 0.3, (value_heads, 1)),
                "dt_bias": random.normal(0, 0.5, gates).ravel(),
                "lower_bound": -5.0 if gate == "sigmoid" else None,
                "beta": random.normal(size=(*tokens, value_heads)),
                "beta_sigmoid": True,
            }
        if cu_seqlens is not None:
            arguments["cu_seqlens"] = np.array(cu_seqlens, np.int32)
        if valid is not None:
            arguments["valid"] = np.array(valid, np.int64)
        if state:
            count = tokens[0] if cu_seqlens is None else len(cu_seqlens) - 1
            arguments["initial_state"] = random.normal(0, 0.3, (count, value_heads, keys, values))
        for edit in edits:
            edit(arguments, random)
        return arguments

    return build


def _pool(
    rows: int, indices: Sequence[int] | None = None, drafts: Sequence[Sequence[int]] | None = None
) -> _Edit:
    def edit(arguments: Arguments, random: np.random.Generator) -> None:
        arguments["state"] = random.normal(
            0, 0.3, (rows, *arguments.pop("initial_state").shape[1:])
        )
        if indices is not None:
            arguments["state_indices"] = np.array(indices, np.int32)
        if drafts is not None:
            arguments["draft_indices"] = np.array(drafts, np.int32)

    return edit


def _among(name: str, *choices: float) -> _Edit:
    def edit(arguments: Arguments, random: np.random.Generator) -> None:
        arguments[name] = random.choice(np.array(choices, float), arguments[name].shape)

    return edit


def _times(factor: float, *names: str, steps: slice = slice(None)) -> _Edit:
    def edit(arguments: Arguments, random: np.random.Generator) -> None:
        for name in names:
            arguments[name][:, steps] *= factor

    return edit


def _without(*names: str) -> _Edit:
    def edit(arguments: Arguments, random: np.random.Generator) -> None:
        for name in names:
            del arguments[name]

    return edit


def _few_keys(count: int, noise: float = 0.0, heads: slice = slice(None)) -> _Edit:
    def edit(arguments: Arguments, random: np.random.Generator) -> None:
        k = arguments["k"][:, :, heads]
        k[:] = k[:, np.arange(k.shape[1]) % count] + noise * random.normal(size=k.shape)

    return edit


def _query_is_key(arguments: Arguments, random: np.random.Generator) -> None:
    arguments["q"] = arguments["k"].copy()


def _poison_padding(arguments: Arguments, random: np.random.Generator) -> None:
    for name in _TOKENS:
        if "valid" in arguments:
            for row, (begin, end) in zip(arguments[name], arguments["valid"], strict=True):
                row[:begin] = row[end:] = np.nan
        else:
            arguments[name][arguments["cu_seqlens"][-1] :] = np.nan


def _ill(
    length: int, *edits: _Edit, sizes: tuple[int, int] = (32, 16), heads: int = 1, **options: Any
) -> _Build:
    """Beta near 1 and a gate near 0."""
    edits = (_among("beta", 0.98, 0.99, 1.0), *edits)
    return inputs(
        1, length, heads=(heads, heads), sizes=sizes, gate_shift=-9, edits=edits, **options
    )


_INF = float("inf")
_OFFSETS = (0, 0, 5, 5, 6, 22, 54, 55, 119, 250)
_LONG_OFFSETS = (0, 7, 3100, 3100, 3300, 6450)
_BOUNDS = ((0, 90), (17, 90), (0, 64), (40, 40), (89, 90))
_MANY = np.cumsum([0, *(n % 7 for n in range(60))]).tolist()
_WIDE = ("float32", "bfloat16", "float64")
_FULL = (128, 128)
_SMALL: dict[str, Any] = {"heads": (1, 2), "sizes": (16, 8)}

CASES = (
    Case(KDA, "plain", inputs(2, 70, l2norm=False, scale=0.3), everywhere=True),
    Case(KDA, "softplus", inputs(2, 50, heads=(2, 4), gate="softplus"), everywhere=True),
    Case(_UNIFORM, "one dtype", inputs(2, 37, gate="sigmoid", state=False), everywhere=True),
    Case(_UNIFORM, "strong", inputs(1, 200, sizes=_FULL, gate="sigmoid", gate_shift=0)),
    Case(_UNIFORM, "weak", inputs(1, 200, sizes=_FULL, gate="sigmoid", gate_shift=-8)),
    *(
        Case(
            KDA,
            f"packed heads of 128, {name}",
            inputs(
                260,
                heads=(1, 2),
                sizes=_FULL,
                gate="softplus",
                per_head=per_head,
                cu_seqlens=_OFFSETS,
                edits=[_poison_padding],
            ),
        )
        for name, per_head in (("a gate a channel", False), ("a gate a head", True))
    ),
    Case(KDA, "heads of 64", inputs(2, 129, heads=(3, 3), sizes=(64, 64), gate="softplus")),
    Case(KDA, "heads of 256", inputs(1, 70, heads=(1, 1), sizes=(256, 256), gate="sigmoid")),
    Case(KDA, "heads of 192 and 72", inputs(1, 70, heads=(1, 2), sizes=(192, 72))),
    Case(KDA, "odd heads of 100", inputs(1, 67, sizes=(100, 100), gate="softplus")),
    Case(KDA, "odd heads of 7 and 12", inputs(3, 33, heads=(1, 3), sizes=(7, 12))),
    Case(KDA, "odd heads of 1", inputs(2, 40, sizes=(1, 1), l2norm=False)),
    Case(KDA, "a gate a head", inputs(2, 70, heads=(2, 4), per_head=True)),
    Case(KDA, "a softplus gate a head", inputs(2, 70, **_SMALL, per_head=True, gate="softplus")),
    *(
        Case(
            KDA,
            f"a gate a head, of {keys} and {values}",
            inputs(
                1, 150, heads=(2, 2 * group), sizes=(keys, values), per_head=True, gate="softplus"
            ),
        )
        for keys, values, group in ((128, 128, 2), (64, 128, 3), (128, 64, 1), (200, 40, 2))
    ),
    Case(
        KDA,
        "a gate a head, of 0 and -inf",
        inputs(2, 140, per_head=True, edits=[_among("g", 0, 0, 0, 0, -30, -_INF)]),
    ),
    Case(KDA, "a gate a head, of -30", inputs(2, 70, per_head=True, edits=[_among("g", -30)])),
    Case(KDA, "a gate a head and one key", _ill(1000, _few_keys(1), per_head=True)),
    Case(KDA, "a gate a head and spans", inputs(1, 1601, **_SMALL, per_head=True, gate_shift=-7)),
    Case(
        KDA,
        "a gate a head, packed",
        inputs(
            260,
            **_SMALL,
            per_head=True,
            gate="sigmoid",
            cu_seqlens=_OFFSETS,
            edits=[_poison_padding],
        ),
    ),
    Case(KDA, "no parameters", inputs(1, 40, gate="sigmoid", edits=[_without("A_log", "dt_bias")])),
    Case(KDA, "one step", inputs(5, 1, sizes=(64, 32))),
    Case(KDA, "only the state is used", inputs(2, 70), unused=["out"]),
    Case(KDA, "only the output is used", inputs(2, 70, state=False), unused=["final_state"]),
    *(
        Case(KDA, f"gates of 0 and {g}", inputs(2, 65, edits=[_among("g", 0, 0, g)]))
        for g in (-3.0, -5.0, -30.0, -1000.0, -_INF)
    ),
    Case(KDA, "all gates -5", inputs(2, 65, edits=[_among("g", -5)])),
    Case(KDA, "all gates -30", inputs(2, 65, state=False, edits=[_among("g", -30)])),
    Case(KDA, "all gates -inf", inputs(2, 65, edits=[_among("g", -_INF)])),
    *(
        Case(
            KDA,
            f"infinite {gate} inputs",
            inputs(2, 65, gate=gate, edits=[_among("g", -_INF, -200, -1, 0, 200, _INF)]),
        )
        for gate in ("softplus", "sigmoid")
    ),
    *(
        Case(KDA, f"one key {length} times", _ill(length, _few_keys(1), _query_is_key))
        for length in (16, 64, 16384)
    ),
    Case(KDA, "nearly parallel keys", _ill(300, _few_keys(1, 0.05), sizes=_FULL)),
    Case(KDA, "one key and any queries", _ill(1000, _few_keys(1), _without("initial_state"))),
    Case(KDA, "leaning keys", _ill(300, _few_keys(1, 0.7), sizes=_FULL)),
    Case(KDA, "two keys in turn", _ill(300, _few_keys(2))),
    Case(KDA, "twenty keys in turn", _ill(600, _few_keys(20))),
    Case(KDA, "queries that are the keys", _ill(200, _query_is_key, sizes=_FULL)),
    Case(
        KDA,
        "queries that their own writes cancel",
        inputs(1, 70, gate_shift=0, edits=[_query_is_key, _among("beta", 0.99)]),
        unused=["final_state"],
        dtypes=("float16", "bfloat16", "float64"),
    ),
    Case(KDA, "one head repeats its key", _ill(1600, _few_keys(1, heads=slice(1, 2)), heads=3)),
    Case(KDA, "beta up to 2", inputs(1, 300, edits=[_times(2, "beta")])),
    Case(KDA, "beta of 0", inputs(1, 70, edits=[_among("beta", 0)])),
    Case(KDA, "tiny beta", inputs(1, 70, state=False, edits=[_times(1e-5, "beta")]), dtypes=_WIDE),
    Case(
        KDA,
        "keys of 0",
        inputs(1, 70, l2norm=False, edits=[_times(0, "q", "k", steps=slice(9, 40))]),
    ),
    Case(KDA, "huge values", inputs(1, 70, edits=[_times(1e20, "v")]), dtypes=_WIDE),
    Case(KDA, "tiny values", inputs(1, 70, state=False, edits=[_times(1e-20, "v")]), dtypes=_WIDE),
    Case(
        KDA,
        "large keys and small beta",
        inputs(1, 70, l2norm=False, edits=[_times(1e3, "q", "k"), _times(1e-6, "beta")]),
        dtypes=_WIDE,
    ),
    Case(
        KDA, "long memory", inputs(1, 5000, **_SMALL, gate_shift=-12, edits=[_times(0.01, "beta")])
    ),
    Case(KDA, "spans", inputs(1, 1601, heads=(1, 1), sizes=_FULL, gate="sigmoid", gate_shift=-8)),
    Case(
        KDA,
        "packed",
        inputs(260, **_SMALL, gate="sigmoid", cu_seqlens=_OFFSETS, edits=[_poison_padding]),
        everywhere=True,
    ),
    Case(KDA, "packed spans", inputs(1, 6500, **_SMALL, gate_shift=-7, cu_seqlens=_LONG_OFFSETS)),
    Case(KDA, "packed and short", inputs(_MANY[-1], **_SMALL, cu_seqlens=_MANY)),
    Case(KDA, "packed and empty", inputs(9, gate="softplus", cu_seqlens=(0, 0, 0))),
    Case(KDA, "packed without tokens", inputs(0, cu_seqlens=(0, 0, 0))),
    Case(KDA, "packed without sequences", inputs(20, gate="softplus", cu_seqlens=(0,))),
    Case(
        KDA,
        "padded",
        inputs(5, 90, **_SMALL, gate="softplus", valid=_BOUNDS, edits=[_poison_padding]),
        everywhere=True,
    ),
    Case(
        KDA, "padded spans", inputs(2, 1700, **_SMALL, gate_shift=-7, valid=((33, 1690), (5, 300)))
    ),
    Case(KDA, "no steps", inputs(2, 0, gate="softplus"), everywhere=True),
    Case(KDA, "no rows", inputs(0, 5, gate="softplus")),
    Case(KDA, "no heads", inputs(2, 20, heads=(0, 0))),
    Case(KDA, "odd heads of 0 keys", inputs(2, 20, sizes=(0, 8), gate="softplus", per_head=True)),
    Case(KDA, "odd heads of 0 values", inputs(2, 20, sizes=(8, 0), gate="softplus")),
    Case(DECODE, "one step", inputs(3, 1, sizes=_FULL, gate="sigmoid", edits=[_pool(3)])),
    Case(
        DECODE,
        "pool",
        inputs(4, 6, heads=(2, 4), gate="softplus", edits=[_pool(7, (5, -1, 0, 2))]),
        everywhere=True,
    ),
    Case(DECODE, "odd heads", inputs(2, 3, sizes=(201, 67), per_head=True, edits=[_pool(2)])),
    Case(DECODE, "infinite gates", inputs(2, 9, edits=[_among("g", 0, -_INF), _pool(2)])),
    Case(DECODE, "prefill", inputs(3, 1600, **_SMALL, gate_shift=-7, edits=[_pool(4, (3, -1, 1))])),
    Case(
        DECODE,
        "padded",
        inputs(5, 90, **_SMALL, valid=_BOUNDS, edits=[_poison_padding, _pool(6, (5, 0, -1, 1, 3))]),
        everywhere=True,
    ),
    Case(
        DECODE,
        "drafts",
        inputs(3, 4, edits=[_pool(11, (5, -1, 0), ((1, 2, 3), (4, 6, 7), (8, -1, 10)))]),
        everywhere=True,
    ),
    Case(
        DECODE,
        "drafts beside a prompt",
        inputs(
            120,
            cu_seqlens=(0, 1, 4, 4, 90, 120),
            edits=[_pool(12, (0, 1, 2, 3, 4), ((5, 6), (7, 8), (9, -1), (-1, -1), (-1, 11)))],
        ),
    ),
    Case(DECODE, "prefill of one key", _ill(100, _few_keys(1), _pool(3, (2,)))),
    Case(
        DECODE,
        "packed",
        inputs(50, cu_seqlens=(0, 1, 1, 30, 34, 45), edits=[_pool(6, (4, 0, 1, -1, 5))]),
        everywhere=True,
    ),
)
