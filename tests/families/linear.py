import math

from hypothesis import strategies as st

from helpers.hardware import has_amx, has_vnni, is_hopper, is_nvidia
from helpers.strategies import (
    cases_of,
    flag,
    leading,
    length,
    stored,
)
from polykern.ops.linear import cases
from polykern.ops.quantize.cases import SINGLES

IN_INTEGERS = (cases.INT8_MATMUL, cases.A8W8)


def gpu_kernels(case, arguments, dtype):
    left, right = (arguments[x] for x in (("a", "b") if "a" in arguments else ("x", "qweight")))
    integers = case.family in IN_INTEGERS
    few = 64 if integers else 16 if case.family is cases.WEIGHT_ONLY else 0
    large = bool(left.size and right.size) and math.prod(left.shape[:-1]) > few
    hopper = large and (integers or dtype != "float32") and is_hopper()
    ampere = large and integers and is_nvidia()
    return ["gpu_hopper"] * hopper + ["gpu_ampere"] * ampere + ["gpu_portable"]


def special_cpu_kernels(case):
    return (["cpu_amx"] * has_amx() + ["cpu_vnni"] * has_vnni()) * (case.family in IN_INTEGERS)


@cases_of(cases.INT8_MATMUL, ["float32"])
def _(draw):
    return cases.integers(leading(draw), draw(length), draw(length))


@cases_of(cases.A8W8, SINGLES)
def _(draw):
    activation = draw(st.sampled_from([None, "relu", "gelu", "silu"]))
    sizes = leading(draw), draw(length), draw(length)
    return cases.layer(*sizes, bias=draw(flag), activation=activation)


@cases_of(cases.WEIGHT_ONLY)
def _(draw):
    return cases.layer(leading(draw), *stored(draw), bias=draw(flag))


@cases_of(cases.MATMUL)
def _(draw):
    return cases.factors(leading(draw), draw(length), draw(length))
