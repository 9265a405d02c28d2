from hypothesis import strategies as st

from helpers.strategies import cases_of, few, flag, length, sequences, width
from polykern.ops.causal_conv1d import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_sliding"]


def kernel(draw):
    return {
        "width": draw(st.integers(1, 8)),
        "bias": draw(flag),
        "activation": draw(st.sampled_from([None, "silu"])),
    }


@cases_of(cases.CONVOLUTION)
def _(draw):
    tokens, options = sequences(draw)
    return cases.inputs(*tokens, draw(width), state=draw(flag), **options, **kernel(draw))


@cases_of(cases.DECODE)
def _(draw):
    rows = draw(few)
    indices = draw(st.permutations([-1, -1, 0, 1, 2, 3]))[:rows]
    return cases.inputs(
        rows, draw(length), draw(width), pool=4, state_indices=indices, **kernel(draw)
    )
