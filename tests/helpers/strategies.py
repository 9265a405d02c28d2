"""Hypothesis strategies that the families share, for small and awkward sizes."""

from hypothesis import strategies as st

from polykern._check.case import DTYPES, Case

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


def leading(draw):
    return draw(st.sampled_from([(), (draw(length),), (draw(few), draw(length))]))


def stored(draw):
    """N, K, the bits and the group size."""
    group = draw(st.sampled_from([None, 32, 64, 128]))
    size = group * draw(few) if group else 2 * draw(length)
    return draw(length), size, draw(st.sampled_from([8, 4])), group
