import re
from types import SimpleNamespace

import pytest
import torch

from helpers import c_api
from helpers.c_api import KINDS, UNKNOWN, dlpack
from helpers.guarded import GuardedDriver
from polykern import _native
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses
from polykern.compat import paddle
from polykern.ops import OPERATORS
from polykern.ops.batch_norm import GRAD_SUMS
from polykern.torch._shim import shim


def layouts(values):
    return {n: dlpack(x, with_memory=False) if torch.is_tensor(x) else x for n, x in values.items()}


def describe(name, arguments, outputs):
    for output in outputs:
        arguments[output].ndim = UNKNOWN
    c_api.call("describe_outputs", name, arguments)
    return {x: (arguments[x].shape[: arguments[x].ndim], [*arguments[x].dtype]) for x in outputs}


def through_c(op, name):
    """Python has allocated the outputs, and C must describe them alike from shapes alone."""
    inputs = op.core_values([True] * len(op.inputs) + [False] * 60)

    def run(_, values, kernel):
        given = {n: x for n, x in zip(KINDS[name], values, strict=True) if x is not None}
        made = [n for n, is_input in zip(KINDS[name], inputs, strict=True) if not is_input]
        outputs = [n for n in made if KINDS[name][n] == c_api.OUTPUT and n in given]
        expected = {x: ([*given[x].shape], [*dlpack(given[x]).dtype]) for x in outputs}
        assert describe(name, layouts(given), outputs) == expected

        lead = next(filter(torch.is_tensor, values))
        size = c_api.workspace_bytes(name, layouts(given))
        whole = {n: dlpack(x) if torch.is_tensor(x) else x for n, x in given.items()}
        c_api.run(name, whole, shim.empty((size,), "uint8", lead))

    return SimpleNamespace(run=run)


@pytest.fixture
def every_call_goes_through_c(monkeypatch):
    names = {id(core): name for name, core in _native.operators.items()}
    for op in OPERATORS:
        monkeypatch.setattr(op, "core", through_c(op, names[id(op.core)]))


def test_it_lists_every_operator_and_field():
    assert c_api.library.polykern_abi_version() == 1
    assert {name: list(kinds) for name, kinds in KINDS.items()} == {
        name: core.fields for name, core in _native.operators.items()
    }


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cases_match_the_reference(case, device, memory, every_call_goes_through_c):
    dtype = case.dtypes[0]
    if dtype == "float64" and device != "cpu":
        pytest.skip("float64 is for the CPU")
    assert not misses(measure(case, dtype, GuardedDriver(device, memory)), dtype)


def test_rare_outputs_are_described_on_request(cpu, every_call_goes_through_c):
    x = torch.ones(5, 4)
    assert paddle.moe_gate_dispatch(x, x, None, 2, 3, True)[3].tolist() == [5, 10, 10, 10]
    moments = torch.tensor([[5.0], [0], [1]]).double().repeat(1, 4)
    sums, _, _ = shim.call(GRAD_SUMS, (x, None, None, moments, 2 * x), (1e-5, 1))
    assert sums.tolist() == [[10] * 4] * 2


def test_what_depends_on_an_unknown_size_is_unknown():
    k = torch.empty(2, 128, 8, dtype=torch.bfloat16)
    outputs = ["y", "final_state", "checkpoints"]
    arguments = layouts(dict.fromkeys(["time_decay", "time_first"], k[0, 0]))
    arguments |= layouts(dict.fromkeys(["k", "v", *outputs], k))
    arguments["k"].shape[1] = arguments["v"].shape[1] = UNKNOWN
    described = describe("wkv", arguments, outputs)
    assert [shape for shape, _ in described.values()] == [[2, -1, 8], [2, 3, 8], [2, -1, 4, 8]]
    assert [dtype[1] for _, dtype in described.values()] == [16, 32, 32]
    with pytest.raises(ValueError, match="wkv: k must have sizes of at least 0, got -1"):
        c_api.workspace_bytes("wkv", arguments)


def test_bad_calls_are_named_and_write_nothing():
    q, out, none = torch.ones(1, 70, 2, 8), torch.zeros(1, 70, 2, 8), torch.empty(0)
    lse = torch.zeros(1, 2, 70)
    good = {x: dlpack(q) for x in "qkv"} | {"out": dlpack(out), "lse": dlpack(lse)}
    for name, arguments, error, message in [
        ("attend", good, ValueError, "call must name one of polykern's operators, got attend"),
        ("attention", good | {"casual": 1}, TypeError, "attention: casual is not one of its"),
        ("attention", {"q": dlpack(q)}, TypeError, "attention: k must be a tensor"),
        ("attention", good | {"v": dlpack(q.half())}, TypeError, "attention: v must be float32"),
        ("attention", good | {"v": dlpack(q.short())}, TypeError, "attention: v has dtype int16"),
        ("attention", good | {"k": dlpack(q, False)}, ValueError, "attention: k must have storage"),
        ("attention", good, ValueError, "attention: workspace must hold"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            c_api.run(name, arguments, none)
    with pytest.raises(TypeError, match="attention: scale must be a float, got an int"):
        c_api.call("describe_outputs", "attention", good | {"scale": 1}, kinds={"scale": c_api.INT})
    with pytest.raises(ValueError, match="rope: k_out must be left out with these arguments"):
        describe("rope", layouts({"q": q, "k_out": out}), ["k_out"])
    assert c_api.library.polykern_describe_outputs(None) == 1
    assert not out.any()
