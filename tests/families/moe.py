from hypothesis import strategies as st

from helpers.strategies import (
    cases_of,
    few,
    flag,
    length,
    width,
)
from polykern.ops.moe import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_rows"]


@cases_of(cases.DISPATCH)
def _(draw):
    experts = draw(width)
    k, capacity = draw(st.integers(1, min(experts, 8))), draw(st.none() | length)
    return cases.dispatch(draw(length), experts, draw(width), k, capacity, draw(flag))


@cases_of(cases.PERMUTE)
def _(draw):
    sizes = draw(length), draw(width), draw(width), draw(st.integers(1, 8))
    return cases.permute(*sizes, draw(st.none() | length))


@cases_of(cases.COMBINE)
def _(draw):
    return cases.combine(draw(length), draw(st.integers(1, 8)), draw(width), draw(few), draw(flag))
