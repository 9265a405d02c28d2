from hypothesis import strategies as st

from helpers.strategies import (
    cases_of,
    flag,
)
from polykern.ops.batch_norm import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_two_pass"]


@cases_of(cases.BATCH_NORM)
def _(draw):
    # With only a few values to a channel, x's gradient is all cancellation.
    shape, training = [draw(st.integers(8, 20)) for _ in "ab"], draw(flag)
    shape += draw(st.lists(st.integers(1, 4), max_size=3))
    without = draw(st.sampled_from([(), ("bias",), ("weight", "bias")]))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return cases.inputs(*shape, channel_axis=axis, training=training, without=without)
