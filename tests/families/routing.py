from hypothesis import strategies as st

from helpers.strategies import cases_of, flag, length
from polykern.ops.routing import SCORINGS, cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_rows"]


@cases_of(cases.ROUTE)
def _(draw):
    groups, size = draw(st.integers(1, 8)), draw(st.integers(1, 40))
    top_groups = draw(st.integers(1, groups))
    return cases.route(
        draw(length),
        groups * size,
        draw(st.integers(1, min(top_groups * size, 8))),
        bias=draw(flag),
        scoring=draw(st.sampled_from(list(SCORINGS))),
        groups=groups,
        top_groups=top_groups,
        group_k=draw(st.integers(1, 2)),
        normalize=draw(flag),
    )
