from hypothesis import strategies as st

from helpers.hardware import is_hopper
from helpers.strategies import bounds, cases_of, few, flag, grouped_heads, length, offsets, width
from polykern.ops.attention import cases


def gpu_kernels(case, arguments, dtype):
    q, k = arguments["q"], arguments.get("k_cache", arguments.get("k"))
    few_queries = "cu_seqlens_q" not in arguments and q.shape[1] * q.shape[2] <= 32 * k.shape[2]
    heads = [arguments[x] for x in ("q", "k", "v", "k_cache", "v_cache") if x in arguments]
    aligned = all(x.size and x.shape[-1] % 8 == 0 for x in heads)
    paged_and_padded = {"block_table", "valid"} <= set(arguments)
    usable = aligned and not paged_and_padded and arguments.get("softcap", 0) <= 128
    keys = k.shape[-3] * (arguments["block_table"].shape[1] if "block_table" in arguments else 1)
    is_tiny = keys <= 64 and max(x.shape[-1] for x in heads) <= 64
    is_tiny &= not {"block_table", "cu_seqlens_k"} <= set(arguments)
    hopper = usable and not is_tiny and dtype != "float32" and is_hopper()
    return ["gpu_split"] * few_queries + ["gpu_hopper"] * hopper + ["gpu_portable"]


def scoring(draw, heads):
    return draw(
        st.fixed_dictionaries(
            {},
            optional={
                "window": st.tuples(st.integers(-1, 40), st.integers(-1, 40)),
                "softcap": st.just(3.0),
                "scale": st.sampled_from([0.2, -0.2, 0.0]),
                "alibi_slopes": st.just(cases._slopes(heads)),
                "sinks": st.just(cases._sinks(heads)),
            },
        )
    )


@cases_of(cases.ATTENTION)
def _(draw):
    rows, queries, keys, heads = draw(few), draw(length), draw(length), grouped_heads(draw)[::-1]
    options = scoring(draw, heads[0]) | {
        "causal": draw(flag),
        "align": draw(st.sampled_from(["bottom_right", "top_left"])),
        "dropout": draw(st.sampled_from([0.0, 0.3])),
        "seed": 1,
    }
    form = draw(st.integers(0, 4))
    if form == 1:
        options["cu_seqlens_q"] = offsets(draw, queries, rows)
        options["cu_seqlens_k"] = offsets(draw, keys, rows)
        rows = None
    elif form == 2 and rows:
        options["valid"] = bounds(draw, rows, keys)
    elif form > 2:
        shape = [size if draw(flag) else 1 for size in (rows, heads[0], queries, keys)]
        options["mask"] = (cases._keeps if form == 3 else cases._bias)(*shape)
    return cases.inputs(rows, queries, keys, heads, (draw(width), draw(width)), **options)


@cases_of(cases.DECODE)
def _(draw):
    lengths = [draw(st.integers(1, 70)), *draw(st.lists(length, max_size=2))]
    heads, sizes = grouped_heads(draw)[::-1], (draw(width), draw(width))
    page = draw(st.sampled_from([None, 16, 48]))
    return cases.cached(
        lengths, draw(few), draw(few), heads, sizes, page, **scoring(draw, heads[0])
    )


@cases_of(cases.PAGED)
def _(draw):
    keys = [draw(st.integers(1, 70)), *draw(st.lists(length, max_size=2))]
    heads, sizes = grouped_heads(draw)[::-1], (draw(width), draw(width))
    options = scoring(draw, heads[0]) | {"causal": draw(flag)}
    page = draw(st.sampled_from([16, 48]))
    return cases.paged([draw(length) for _ in keys], keys, heads, sizes, page, **options)
