from hypothesis import strategies as st

from helpers.hardware import is_hopper
from helpers.strategies import cases_of, flag, leading, width
from polykern.ops.cross_entropy import cases


def gpu_kernels(case, arguments, dtype):
    if case.family is cases.CROSS_ENTROPY:
        return ["gpu_rows"]
    hopper = dtype != "float32" and arguments["x"].size > 0 and is_hopper()
    return ["gpu_hopper"] * hopper + ["gpu_portable"]


def options(draw):
    optional = {
        "reduction": st.sampled_from(["sum", "none"]),
        "ignore_index": st.sampled_from([-1, 0]),
        "label_smoothing": st.sampled_from([0.1, 1.0]),
        "softcap": st.just(3.0),
        "logit_scale": st.sampled_from([0.5, 0.0]),
        "z_loss": st.just(0.01),
    }
    return draw(st.fixed_dictionaries({}, optional=optional))


@cases_of(cases.CROSS_ENTROPY)
def _(draw):
    return cases.logits(*leading(draw), draw(width), **options(draw))


@cases_of(cases.LINEAR)
def _(draw):
    return cases.layer(leading(draw), draw(width), draw(width), bias=draw(flag), **options(draw))
