import numpy as np
from hypothesis import strategies as st

from helpers.hardware import is_hopper
from helpers.strategies import cases_of, few, flag, length, width
from polykern.ops.experts import cases
from polykern.ops.glu import ACTIVATIONS

counts = st.lists(length, min_size=1, max_size=5)
schemes = st.tuples(st.sampled_from([4, 8]), st.sampled_from([None, 32, 64, 128]))


def gpu_kernels(case, arguments, dtype):
    stacks = [x for x in arguments.values() if np.ndim(x) == 3]
    rows = arguments.get("experts", arguments["x"])
    is_whole = all(size and size % 8 == 0 for stack in stacks for size in stack.shape[1:])
    is_served = case.family in (cases.GROUPED, cases.EXPERTS) and dtype != "float32"
    hopper = is_served and is_whole and rows.size > 0 and is_hopper()
    return ["gpu_hopper"] * hopper + ["gpu_portable"]


def quantisable(draw, scheme):
    return 2 * draw(width) if scheme[1] is None else scheme[1] * draw(st.integers(1, 3))


def gate(draw):
    options = {"activation": draw(st.sampled_from(list(ACTIVATIONS))), "interleaved": draw(flag)}
    return options | draw(st.sampled_from([{}, {"limit": 1.1}, cases.GPT_OSS]))


@cases_of(cases.GROUPED)
def _(draw):
    return cases.grouped(draw(counts), draw(width), draw(width), draw(few))


@cases_of(cases.QUANTIZED_GROUPED)
def _(draw):
    scheme = draw(schemes)
    return cases.grouped(draw(counts), draw(width), quantisable(draw, scheme), draw(few), scheme)


@cases_of(cases.EXPERTS)
def _(draw):
    routing = draw(length), draw(st.integers(1, 4)), draw(st.integers(1, 9))
    sizes = draw(width), draw(width)
    return cases.layer(*routing, *sizes, draw(flag), **gate(draw))


@cases_of(cases.QUANTIZED_EXPERTS)
def _(draw):
    routing, scheme = (
        (draw(length), draw(st.integers(1, 4)), draw(st.integers(1, 4))),
        draw(schemes),
    )
    sizes = quantisable(draw, scheme), quantisable(draw, scheme)
    return cases.layer(*routing, *sizes, draw(flag), scheme, **gate(draw))
