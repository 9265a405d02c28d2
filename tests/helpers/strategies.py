"""Hypothesis strategies for valid calls of each operator, with small and awkward sizes."""

from hypothesis import strategies as st

from polykern._check.case import DTYPES, Case
from polykern._check.cases import attention, batch_norm, kda, linear, moe, nms, rope, wkv

flag = st.booleans()
few = st.sampled_from([2, 1, 3, 0])
length = st.integers(0, 70)
width = st.integers(1, 40)
FAMILIES = {}


def cases_of(family, dtypes=DTYPES):
    """Registers a function that draws the builder of one call's arguments."""

    def register(draw_builder):
        @st.composite
        def cases(draw):
            return Case(family, str(draw(st.integers(0, 99))), draw_builder(draw), dtypes=dtypes)

        FAMILIES[family.name] = cases()

    return register


def offsets(draw, total, sequences):
    return [0, *sorted(draw(st.integers(0, total)) for _ in range(sequences))]


def bounds(draw, rows, steps):
    return [sorted(draw(st.integers(0, steps)) for _ in "ab") for _ in range(rows)]


def sequences(draw):
    """The leading axes, and the options that pack or pad them."""
    rows, steps, form = draw(few), draw(length), draw(st.integers(0, 2))
    if form == 1:
        return (steps,), {"cu_seqlens": offsets(draw, steps, rows)}
    return (rows, steps), {"valid": bounds(draw, rows, steps)} if form and rows else {}


def grouped_heads(draw):
    heads = draw(st.integers(1, 3))
    return heads, heads * draw(st.integers(1, 3))


@cases_of(wkv.WKV)
def _(draw):
    tokens, options = sequences(draw)
    return wkv.inputs(*tokens, draw(width), state=draw(flag), **options)


def kda_options(draw):
    return {
        "heads": grouped_heads(draw),
        "sizes": (draw(width), draw(width)),
        "gate": draw(st.sampled_from(["log", "softplus", "sigmoid"])),
        "gate_shift": draw(st.sampled_from([-2.0, -8.0, 3.0])),
        "per_head": draw(flag),
    }


@cases_of(kda.KDA)
def _(draw):
    tokens, options = sequences(draw)
    return kda.inputs(*tokens, state=draw(flag), **options, **kda_options(draw))


@cases_of(kda.DECODE)
def _(draw):
    rows = draw(few)
    indices = draw(st.permutations([-1, -1, 0, 1, 2, 3]))[:rows]
    return kda.inputs(rows, draw(length), edits=[kda._pool(4, indices)], **kda_options(draw))


def scoring(draw, heads):
    return draw(
        st.fixed_dictionaries(
            {},
            optional={
                "window": st.tuples(st.integers(-1, 40), st.integers(-1, 40)),
                "softcap": st.just(3.0),
                "scale": st.sampled_from([0.2, -0.2, 0.0]),
                "alibi_slopes": st.just(attention._slopes(heads)),
            },
        )
    )


@cases_of(attention.ATTENTION)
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
        options["mask"] = (attention._keeps if form == 3 else attention._bias)(*shape)
    return attention.inputs(rows, queries, keys, heads, (draw(width), draw(width)), **options)


@cases_of(attention.DECODE)
def _(draw):
    lengths = [draw(st.integers(1, 70)), *draw(st.lists(length, max_size=2))]
    heads, sizes = grouped_heads(draw)[::-1], (draw(width), draw(width))
    page = draw(st.sampled_from([None, 16, 48]))
    return attention.cached(
        lengths, draw(few), draw(few), heads, sizes, page, **scoring(draw, heads[0])
    )


@cases_of(rope.ROPE)
def _(draw):
    tokens, pairs = (draw(few), draw(length)), draw(width)
    tables = [None, (71, pairs), (71, 2 * pairs), (*tokens, pairs)]
    table = draw(st.sampled_from(tables))
    positions = draw(st.sampled_from([None, tokens, tokens[1:]])) if table in tables[:3] else None
    heads = draw(st.lists(few, min_size=1, max_size=3))
    options = {"rotary_dim": 2 * pairs, "interleaved": draw(flag)}
    return rope.inputs(tokens, heads, 2 * pairs + draw(few), table, positions, **options)


@cases_of(moe.DISPATCH)
def _(draw):
    experts = draw(width)
    k, capacity = draw(st.integers(1, min(experts, 8))), draw(st.none() | length)
    return moe.dispatch(draw(length), experts, draw(width), k, capacity, draw(flag))


@cases_of(moe.PERMUTE)
def _(draw):
    sizes = draw(length), draw(width), draw(width), draw(st.integers(1, 8))
    return moe.permute(*sizes, draw(st.none() | length))


@cases_of(moe.COMBINE)
def _(draw):
    return moe.combine(draw(length), draw(st.integers(1, 8)), draw(width), draw(few), draw(flag))


@cases_of(batch_norm.BATCH_NORM)
def _(draw):
    # With only a few values to a channel, x's gradient is all cancellation.
    shape, training = [draw(st.integers(8, 20)) for _ in "ab"], draw(flag)
    shape += draw(st.lists(st.integers(1, 4), max_size=3))
    without = draw(st.sampled_from([(), ("bias",), ("weight", "bias")]))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return batch_norm.inputs(*shape, channel_axis=axis, training=training, without=without)


@cases_of(nms.NMS)
def _(draw):
    optional = {
        "pre_top_k": length,
        "max_detections": length,
        "normalized": flag,
        "iou_threshold": st.sampled_from([0.0, 0.5, 0.75, 1.0]),
        "eta": st.just(0.875),
    }
    options = draw(st.fixed_dictionaries({}, optional=optional))
    classes = draw(few)
    background = draw(st.sampled_from([None, *range(classes)]))
    return nms.inputs(draw(few), classes, draw(length), levels=16, background=background, **options)


def leading(draw):
    return draw(st.sampled_from([(), (draw(length),), (draw(few), draw(length))]))


def stored(draw):
    """N, K, the bits and the group size."""
    group = draw(st.sampled_from([None, 32, 64, 128]))
    size = group * draw(few) if group else 2 * draw(length)
    return draw(length), size, draw(st.sampled_from([8, 4])), group


SINGLES = DTYPES[:3]


@cases_of(linear.QUANTIZE, SINGLES)
def _(draw):
    rows, rounding = leading(draw), draw(st.sampled_from(["even", "away"]))
    scale = draw(st.sampled_from([None, 0.25, (1,), (*rows, 1)]))
    return linear.floats("x", *rows, draw(length), scale=scale, rounding=rounding)


@cases_of(linear.DEQUANTIZE)
def _(draw):
    rows = leading(draw)
    return linear._codes(*rows, draw(length), scale=draw(st.sampled_from([0.25, (1,), (*rows, 1)])))


@cases_of(linear.QUANTIZE_WEIGHT, SINGLES)
def _(draw):
    channels, size, bits, group = stored(draw)
    return linear.floats("weight", channels, size, bits=bits, group_size=group)


@cases_of(linear.DEQUANTIZE_WEIGHT)
def _(draw):
    return linear._stored(*stored(draw))


@cases_of(linear.INT8_MATMUL, ["float32"])
def _(draw):
    return linear.integers(leading(draw), draw(length), draw(length))


@cases_of(linear.A8W8, SINGLES)
def _(draw):
    activation = draw(st.sampled_from([None, "relu", "gelu", "silu"]))
    sizes = leading(draw), draw(length), draw(length)
    return linear.layer(*sizes, bias=draw(flag), activation=activation)


@cases_of(linear.WEIGHT_ONLY)
def _(draw):
    return linear.layer(leading(draw), *stored(draw), bias=draw(flag))


@cases_of(linear.MATMUL)
def _(draw):
    return linear.factors(leading(draw), draw(length), draw(length))
