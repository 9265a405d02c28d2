from hypothesis import strategies as st

from helpers.strategies import cases_of, flag, leading
from polykern.ops.norm import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_rows"]


def rows(draw, names, **options):
    given = " ".join(name for name in names.split() if draw(flag))
    # With only a few channels, x's gradient is all cancellation.
    return cases.inputs(*leading(draw), draw(st.integers(12, 70)), given=given, **options)


@cases_of(cases.RMS)
def _(draw):
    activation = draw(st.sampled_from(["silu", "sigmoid"]))
    return rows(
        draw, "weight residual gate", offset=1.0 * draw(flag), eps=1e-6, gate_activation=activation
    )


@cases_of(cases.WIDE_LAYER)
def _(draw):
    return rows(draw, "weight bias residual", eps=1e-5)
