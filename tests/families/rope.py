from hypothesis import strategies as st

from helpers.strategies import (
    cases_of,
    few,
    flag,
    length,
    width,
)
from polykern.ops.rope import cases


def gpu_kernels(case, arguments, dtype):
    if case.family is cases.NORMED:
        return ["gpu_rows"]
    odd = case.name.startswith(("partial and odd", "head of 2,"))
    return ["gpu_vector"] * (not odd) + ["gpu_strided"]


@cases_of(cases.ROPE)
def _(draw):
    tokens, pairs = (draw(few), draw(length)), draw(width)
    tables = [None, (71, pairs), (71, 2 * pairs), (*tokens, pairs)]
    table = draw(st.sampled_from(tables))
    positions = draw(st.sampled_from([None, tokens, tokens[1:]])) if table in tables[:3] else None
    heads = draw(st.lists(few, min_size=1, max_size=3))
    options = {"rotary_dim": 2 * pairs, "interleaved": draw(flag)}
    return cases.inputs(tokens, heads, 2 * pairs + draw(few), table, positions, **options)
