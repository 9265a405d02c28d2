from hypothesis import strategies as st

from helpers.strategies import cases_of, flag, leading, length
from polykern.ops.glu import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_rows"]


@cases_of(cases.GLU)
def _(draw):
    activation = draw(st.sampled_from(list(cases.ACTIVATIONS)))
    return cases.inputs(*leading(draw), draw(length), fused=draw(flag), activation=activation)
