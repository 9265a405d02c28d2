from hypothesis import strategies as st

from helpers.strategies import (
    cases_of,
    leading,
    length,
    stored,
)
from polykern.ops.quantize import cases
from polykern.ops.quantize.cases import SINGLES


def gpu_kernels(case, arguments, dtype):
    return ["gpu_rows"]


@cases_of(cases.QUANTIZE, SINGLES)
def _(draw):
    rows, rounding = leading(draw), draw(st.sampled_from(["even", "away"]))
    scale = draw(st.sampled_from([None, 0.25, (1,), (*rows, 1)]))
    return cases.floats("x", *rows, draw(length), scale=scale, rounding=rounding)


@cases_of(cases.DEQUANTIZE)
def _(draw):
    rows = leading(draw)
    return cases.stored_rows(
        *rows, draw(length), scale=draw(st.sampled_from([0.25, (1,), (*rows, 1)]))
    )


@cases_of(cases.QUANTIZE_WEIGHT, SINGLES)
def _(draw):
    channels, size, bits, group = stored(draw)
    return cases.floats("weight", channels, size, bits=bits, group_size=group)


@cases_of(cases.DEQUANTIZE_WEIGHT)
def _(draw):
    return cases.stored_weight(*stored(draw))
