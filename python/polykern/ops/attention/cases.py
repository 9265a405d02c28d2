from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family, Named, copy_of
from polykern._operator import Array, Tensor
from polykern.ops.attention import reference

_Build = Callable[[np.random.Generator], Arguments]


def _parts(name: str, output: Array) -> Named:
    """Empty rows have an lse of -inf, and the unused parts of caches hold NaN."""
    if name == "out":
        return {name: output}
    special = np.isneginf(output) if name == "lse" else np.isnan(output)
    return {name: np.where(special, 0, output), f"gaps in {name}": special}


def _reference_grads(grads: Named, **arguments: Any) -> Named:
    return reference.attention_grads(grads["out"], grads["lse"], **arguments)


def _decode(k_cache: Tensor, v_cache: Tensor, **arguments: Any) -> Named:
    given = {"k_cache": k_cache, "v_cache": v_cache}
    caches = {name: copy_of(x) for name, x in given.items()}
    out, lse = pk.attention_decode(**caches, **arguments, return_lse=True)
    return {"out": out, "lse": lse, **caches}


ATTENTION = Family(
    "attention",
    run=lambda **arguments: pk.attention(**arguments, return_lse=True)._asdict(),
    reference=lambda **arguments: dict(
        zip(("out", "lse"), reference.attention(**arguments), strict=True)
    ),
    reference_grads=_reference_grads,
    main=("q", "k", "v", "out"),
    differentiable=("q", "k", "v", "sinks", "mask"),
    parts=_parts,
)
WITH_MASK_LIKE_Q = replace(ATTENTION, main=(*ATTENTION.main, "mask"))
PAGED = replace(
    ATTENTION,
    name="paged attention",
    reference_grads=lambda grads, **arguments: {},
    differentiable=(),
)
DECODE = Family(
    "attention_decode",
    run=_decode,
    reference=lambda **arguments: dict(
        zip(
            ("out", "lse", "k_cache", "v_cache"),
            reference.attention_decode(**arguments),
            strict=True,
        )
    ),
    reference_grads=lambda grads, **arguments: {},
    main=("q", "k", "v", "k_cache", "v_cache", "out"),
    differentiable=(),
    parts=_parts,
)


def _options(options: Arguments, random: np.random.Generator) -> Arguments:
    """Lists become index tensors, and functions are given the generator."""
    return {
        name: x(random) if callable(x) else np.array(x, np.int32) if isinstance(x, list) else x
        for name, x in options.items()
    }


def inputs(
    rows: int | None,
    queries: int,
    keys: int,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (32, 32),
    spread: float = 1.0,
    **options: Any,
) -> _Build:
    def build(random: np.random.Generator) -> Arguments:
        batch = () if rows is None else (rows,)
        arguments = _options(options, random) | {
            "q": random.normal(0, spread, (*batch, queries, heads[0], sizes[0])),
            "k": random.normal(size=(*batch, keys, heads[1], sizes[0])),
            "v": random.normal(size=(*batch, keys, heads[1], sizes[1])),
        }
        for row, (begin, end) in enumerate(options.get("valid", ())):
            for name in "kv":
                arguments[name][row, :begin] = arguments[name][row, end:] = np.nan
        for name, offsets in (("q", "cu_seqlens_q"), ("k", "cu_seqlens_k"), ("v", "cu_seqlens_k")):
            if offsets in options:
                arguments[name][..., options[offsets][-1] :, :, :] = np.nan
        return arguments

    return build


def cached(
    lengths: list[int],
    queries: int,
    added: int,
    heads: tuple[int, int] = (8, 2),
    sizes: tuple[int, int] = (32, 32),
    page: int | None = None,
    **options: Any,
) -> _Build:
    def build(random: np.random.Generator) -> Arguments:
        rows, most = len(lengths), max(lengths) + added
        pages = -(-most // page) if page else 1
        table = random.permutation(rows * pages) if page else np.arange(rows)
        arguments = _options(options | {"cache_seqlens": lengths}, random)
        arguments["q"] = random.normal(size=(rows, queries, heads[0], sizes[0]))
        for name, size in zip("kv", sizes, strict=True):
            cache = random.normal(size=(rows, pages * (page or most), heads[1], size))
            cache[np.arange(cache.shape[1]) >= np.array(lengths)[:, None]] = np.nan
            arguments[f"{name}_cache"] = cache.reshape(rows * pages, -1, heads[1], size)[
                table.argsort()
            ]
            if added:
                arguments[name] = random.normal(size=(rows, added, heads[1], size))
        if page:
            needed = np.arange(pages) * page < np.array(lengths)[:, None] + added
            arguments["block_table"] = np.where(needed, table.reshape(rows, pages), -1)
        return arguments

    return build


def paged(
    queries: list[int],
    keys: list[int],
    heads: tuple[int, int] = (8, 2),
    sizes: tuple[int, int] = (32, 32),
    page: int = 16,
    **options: Any,
) -> _Build:
    """Packed sequences with so many queries and keys each."""

    def build(random: np.random.Generator) -> Arguments:
        caches = cached(keys, 0, 0, heads, sizes, page)(random)
        return _options(options, random) | {
            "q": random.normal(size=(sum(queries), heads[0], sizes[0])),
            "k": caches["k_cache"],
            "v": caches["v_cache"],
            "block_table": caches["block_table"],
            "cu_seqlens_q": np.cumsum([0, *queries]),
            "cu_seqlens_k": np.cumsum([0, *keys]),
        }

    return build


def _sinks(heads: int) -> Callable[[np.random.Generator], Array]:
    return lambda random: random.uniform(3, 5, heads)


def _blocks(queries: int, keys: int, side: int = 150) -> Callable[[np.random.Generator], Array]:
    """It hides some tiles wholly, and keeps all of others."""
    i, j = np.indices((queries, keys), sparse=True)
    return lambda random: (i // side + j // (2 * side)) % 3 == 1


def _slopes(*shape: int) -> Callable[[np.random.Generator], Array]:
    return lambda random: random.uniform(0, 0.3, shape)


def _keeps(*shape: int) -> Callable[[np.random.Generator], Array]:
    """Some queries keep nothing."""
    return lambda random: (
        random.uniform(size=shape) < random.choice([0, 0.1, 0.9], (*shape[:-1], 1))
    )


def _bias(*shape: int, hidden: float = -np.inf) -> Callable[[np.random.Generator], Array]:
    return lambda random: np.where(_keeps(*shape)(random), random.normal(size=shape), hidden)


_PACKED: dict[str, Any] = {
    "cu_seqlens_q": [0, 0, 5, 9, 9, 130, 140],
    "cu_seqlens_k": [0, 3, 8, 8, 8, 220, 224],
}
_LONG: dict[str, Any] = {
    "cu_seqlens_q": [0, 1, 300, 300, 690],
    "cu_seqlens_k": [0, 140, 270, 300, 820],
}
_BOUNDS = [[0, 120], [17, 120], [0, 97], [40, 40]]
_SCORING: dict[str, Any] = {"window": (40, 7), "softcap": 3.0, "scale": 0.4}

CASES = (
    Case(ATTENTION, "plain", inputs(2, 70, 110), everywhere=True, unused=["lse"]),
    Case(ATTENTION, "causal", inputs(2, 200, 200, causal=True), everywhere=True),
    Case(ATTENTION, "only lse is used", inputs(2, 40, 50), unused=["out"]),
    Case(ATTENTION, "one head for each", inputs(1, 130, 130, (3, 3), (64, 64), causal=True)),
    Case(ATTENTION, "one head for all", inputs(1, 50, 900, (7, 1), (128, 128), causal=True)),
    Case(ATTENTION, "more queries than keys", inputs(2, 150, 40, causal=True)),
    Case(ATTENTION, "top left", inputs(2, 40, 150, causal=True, align="top_left")),
    Case(ATTENTION, "one query", inputs(3, 1, 300, causal=True)),
    Case(
        ATTENTION,
        "two queries with options",
        inputs(
            2,
            2,
            420,
            softcap=3.0,
            alibi_slopes=_slopes(4),
            mask=_bias(2, 4, 2, 420),
            dropout=0.1,
            seed=3,
        ),
    ),
    Case(ATTENTION, "heads of 192 and 128", inputs(1, 70, 100, sizes=(192, 128))),
    Case(ATTENTION, "heads of 256", inputs(1, 70, 100, sizes=(256, 256), causal=True)),
    Case(ATTENTION, "heads of 100 and 7", inputs(2, 33, 97, sizes=(100, 7))),
    Case(ATTENTION, "window", inputs(1, 500, 520, window=(100, 30))),
    Case(ATTENTION, "causal window", inputs(1, 300, 300, window=(5, -1), causal=True)),
    Case(ATTENTION, "softcap", inputs(2, 70, 110, spread=4, softcap=5.0)),
    Case(ATTENTION, "wide softcap", inputs(2, 70, 110, softcap=1e4)),
    Case(ATTENTION, "alibi", inputs(2, 70, 210, alibi_slopes=_slopes(4), causal=True)),
    Case(ATTENTION, "large logits", inputs(2, 70, 210, sizes=(4, 32), spread=20)),
    Case(
        ATTENTION,
        "boolean mask",
        inputs(2, 70, 110, mask=_keeps(2, 1, 70, 110), causal=True),
        everywhere=True,
    ),
    Case(ATTENTION, "mask of keys", inputs(2, 70, 110, mask=lambda r: r.uniform(size=110) < 0.5)),
    Case(ATTENTION, "added mask", inputs(2, 70, 110, mask=_bias(4, 70, 110))),
    Case(ATTENTION, "added mask of -1e38", inputs(2, 70, 110, mask=_bias(70, 110, hidden=-1e38))),
    Case(ATTENTION, "mask of blocks", inputs(1, 460, 1000, (2, 1), mask=_blocks(460, 1000))),
    Case(
        ATTENTION,
        "mask of blocks, in order",
        inputs(1, 460, 700, (1, 1), (72, 72), mask=_blocks(460, 700), deterministic=True),
    ),
    Case(
        ATTENTION,
        "mask of blocks, and heads of 256",
        inputs(1, 330, 700, (1, 1), (256, 256), mask=_blocks(330, 700), valid=[[21, 690]]),
    ),
    Case(WITH_MASK_LIKE_Q, "learnt bias", inputs(3, 140, 140, mask=_bias(1, 4, 140, 140))),
    Case(WITH_MASK_LIKE_Q, "bias of each score", inputs(2, 49, 49, mask=_bias(2, 4, 49, 49))),
    Case(ATTENTION, "bias of each query", inputs(2, 70, 150, mask=_bias(2, 1, 70, 1))),
    Case(ATTENTION, "sinks", inputs(2, 150, 110, sinks=_sinks(4), causal=True), everywhere=True),
    Case(
        ATTENTION,
        "sinks far from the scores",
        inputs(2, 70, 40, sinks=lambda _: np.array([-np.inf, 0, 200, -1e30]), causal=True),
    ),
    Case(
        ATTENTION,
        "heads of 192 and 128, with options",
        inputs(2, 150, 200, (2, 1), (192, 128), **_SCORING, dropout=0.2, seed=2, sinks=_sinks(2)),
    ),
    Case(
        ATTENTION,
        "heads of 256, long and packed",
        inputs(None, 700, 830, (2, 1), (256, 256), **_LONG, causal=True),
    ),
    Case(
        ATTENTION,
        "few queries on many keys",
        inputs(1, 37, 2500, (4, 1), (64, 64), sinks=_sinks(4), causal=True),
    ),
    Case(
        ATTENTION,
        "few packed queries on many keys",
        inputs(
            None,
            150,
            2600,
            (3, 1),
            (72, 40),
            cu_seqlens_q=[0, 1, 1, 10, 11, 148],
            cu_seqlens_k=[0, 1500, 1510, 2200, 2200, 2590],
            causal=True,
        ),
    ),
    Case(ATTENTION, "dropout", inputs(2, 70, 210, dropout=0.3, seed=-7, causal=True)),
    Case(
        ATTENTION,
        "every option",
        inputs(
            4,
            100,
            120,
            **_SCORING,
            alibi_slopes=_slopes(4, 4),
            mask=_bias(4, 1, 1, 120),
            valid=_BOUNDS,
            dropout=0.1,
            seed=[5],
        ),
        everywhere=True,
    ),
    Case(ATTENTION, "padded", inputs(4, 120, 120, valid=_BOUNDS, causal=True), everywhere=True),
    Case(ATTENTION, "packed", inputs(None, 150, 230, **_PACKED, causal=True), everywhere=True),
    Case(
        ATTENTION,
        "packed in a row",
        inputs(1, 150, 230, **_PACKED, **_SCORING, alibi_slopes=_slopes(6, 4), dropout=0.2, seed=1),
    ),
    Case(
        ATTENTION,
        "long and packed",
        inputs(None, 700, 830, (4, 1), (128, 128), **_LONG, causal=True),
    ),
    Case(
        ATTENTION,
        "long, packed and in order",
        inputs(None, 700, 830, (2, 2), (64, 40), **_LONG, window=(150, 20), deterministic=True),
    ),
    Case(
        ATTENTION,
        "long and padded",
        inputs(
            3,
            400,
            400,
            (2, 1),
            (96, 96),
            valid=[[0, 259], [131, 400], [70, 90]],
            deterministic=True,
        ),
    ),
    Case(
        ATTENTION,
        "tiles of queries that see no key",
        inputs(1, 512, 127, (2, 2), (64, 64), causal=True),
    ),
    Case(
        ATTENTION,
        "tiles of left padding",
        inputs(2, 512, 512, (2, 1), (128, 128), valid=[[200, 512], [512, 512]], causal=True),
    ),
    Case(
        ATTENTION,
        "tiles of keys that no query sees",
        inputs(1, 70, 700, (2, 2), (128, 64), window=(30, 0)),
    ),
    Case(
        ATTENTION,
        "a first and a last sequence without keys or queries",
        inputs(
            None,
            9,
            7,
            (2, 2),
            (64, 128),
            cu_seqlens_q=[0, 0, 2, 5, 9, 9],
            cu_seqlens_k=[0, 2, 2, 5, 5, 7],
        ),
    ),
    Case(ATTENTION, "many short rows", inputs(140, 33, 20, sizes=(8, 8), causal=True)),
    Case(
        ATTENTION,
        "packed without sequences",
        inputs(None, 5, 6, cu_seqlens_q=[0], cu_seqlens_k=[0]),
    ),
    Case(ATTENTION, "no keys", inputs(2, 5, 0), everywhere=True),
    Case(ATTENTION, "no queries", inputs(2, 0, 5)),
    Case(ATTENTION, "no rows", inputs(0, 5, 5)),
    Case(ATTENTION, "no heads", inputs(2, 5, 5, (0, 0))),
    Case(ATTENTION, "no channels", inputs(2, 5, 5, sizes=(0, 0))),
    Case(PAGED, "causal", paged([1, 0, 70, 3], [900, 20, 100, 0], causal=True), everywhere=True),
    Case(PAGED, "prompts", paged([260, 300], [500, 300], (2, 1), (128, 128), 256, causal=True)),
    Case(
        PAGED,
        "with options",
        paged([9, 150], [700, 190], (4, 2), (256, 256), 48, **_SCORING, sinks=_sinks(4)),
    ),
    Case(DECODE, "draft tokens", cached([2500, 30], 9, 9, (8, 1), (128, 128), sinks=_sinks(8))),
    Case(DECODE, "sinks", cached([700, 0], 1, 1, sinks=_sinks(8))),
    Case(DECODE, "one token", cached([0, 200, 95, 96], 1, 1), everywhere=True),
    Case(DECODE, "paged", cached([0, 200, 47, 31], 3, 3, page=16), everywhere=True),
    Case(DECODE, "nothing appended", cached([0, 130], 2, 0, sizes=(192, 128), page=48)),
    Case(DECODE, "long", cached([3, 2500, 0, 700], 1, 1, sizes=(128, 128))),
    Case(
        DECODE,
        "long and paged",
        cached([1500, 40], 5, 5, sizes=(256, 64), page=32, window=(900, 0)),
    ),
    Case(DECODE, "many key heads", cached([20, 400], 1, 1, (55, 11), (24, 40), page=16)),
    Case(DECODE, "many rows", cached(list(range(0, 350, 5)), 1, 1, (2, 1), (8, 8))),
    Case(DECODE, "chunk of a prompt", cached([300, 7], 150, 150, (2, 1), (64, 64))),
    Case(DECODE, "chunk of a paged prompt", cached([300, 7], 70, 70, (2, 1), (64, 64), page=16)),
    Case(DECODE, "one page of 50 for each row", cached([47, 3, 20], 2, 2, page=50)),
    Case(DECODE, "prefill", cached([0, 20], 100, 100, (2, 2), (100, 100))),
    Case(
        DECODE,
        "every option",
        cached([110, 118, 60, 90], 2, 2, **_SCORING, alibi_slopes=_slopes(4, 8), valid=_BOUNDS),
    ),
)
