"""Run by test_amx.py, in a process that has the model of AMX loaded."""

import ctypes

import pytest
import torch

import polykern as pk
from helpers.common import EVERYWHERE, arguments_of
from helpers.guarded import LAYOUTS, GuardedDriver
from helpers.guarded_fixture import memory  # noqa: F401
from polykern._check.case import Case
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses
from polykern._check.drivers import TorchDriver
from polykern.ops.attention import cases as attention
from polykern.ops.experts import cases as experts
from polykern.ops.linear import cases as linear

count_products = ctypes.CDLL(None).modelled_products
# Large enough to be split between threads.
BUSY = [
    Case(attention.ATTENTION, "sliding", attention.inputs(1, 400, 400, (3, 1), window=(150, 0))),
    Case(experts.EXPERTS, "busy", experts.layer(100, 2, 2, 136, 264)),
    Case(linear.A8W8, "busy", linear.layer((70,), 600, 1100)),
    Case(linear.WEIGHT_ONLY, "busy", linear.layer((70,), 150, 600)),
    Case(linear.MATMUL, "busy", linear.factors((400,), 70, 600)),
]


def multiplying(cases):
    families = ("attention", "linear", "matmul", "moe_experts")
    return [case for case in cases if any(name in case.family.name for name in families)]


def assert_matches(case, driver):
    dtype = "bfloat16" if "bfloat16" in case.dtypes else case.dtypes[0]
    assert not misses(measure(case, dtype, driver), dtype)


def test_amx_is_chosen():
    a, b = torch.ones(2, 8, 8, dtype=torch.int8)
    assert pk._native.info().isas[0] == "amx"
    assert pk.explain(pk.int8_matmul, a, b).kernel == "cpu_amx"


@pytest.mark.parametrize("case", multiplying(CASES), ids=str)
def test_a_case_matches_the_reference(case, memory):  # noqa: F811
    with memory.at_edge("end"):
        assert_matches(case, GuardedDriver("cpu", memory))


@pytest.mark.parametrize("case", multiplying(EVERYWHERE), ids=str)
def test_views_match_the_reference(case, memory):  # noqa: F811
    assert_matches(case, GuardedDriver("cpu", memory, LAYOUTS))


@pytest.mark.parametrize("case", BUSY, ids=str)
def test_tiles_give_the_same_bits_on_any_number_of_threads(case):
    arguments = arguments_of(case, TorchDriver(), "bfloat16", needs_grad=True)
    inputs = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    before, results = torch.get_num_threads(), []
    for threads in (1, 7, before):
        torch.set_num_threads(threads)
        start = count_products()
        out, *_ = case.family.run(**arguments).values()
        assert count_products() > start
        results.append([out, *(torch.autograd.grad(out, inputs, out.sin()) if inputs else ())])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_keys_that_no_query_of_a_tile_sees_may_be_nan():
    q, k, v = torch.randn(3, 1, 200, 4, 40).bfloat16()
    expected = pk.attention(q, k[:, :, :1], v[:, :, :1], causal=True)
    k[:, 112:] = v[:, 112:] = torch.nan
    got = pk.attention(q, k[:, :, :1], v[:, :, :1], causal=True)
    assert torch.equal(got[:, :112], expected[:, :112])
