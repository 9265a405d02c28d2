"""On a GPU nobody reads indices on the host. Bad ones do no harm, and a later call raises."""

import pytest
import torch

import polykern as pk
from helpers import bad_indices
from helpers.bad_indices import INDEXED, assert_found
from helpers.common import arguments_of, case_named, run_python
from helpers.guarded import GuardedDriver

dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture
def driver(gpu, memory):
    return GuardedDriver(gpu, memory)


@pytest.mark.parametrize(("name", "argument"), INDEXED)
@pytest.mark.parametrize("limit", [2000, 2**31, 2**62])
@dtypes
def test_bad_indices_stay_inside_the_tensors(name, argument, limit, dtype, driver):
    bad_indices.check_random_indices_do_no_harm(name, argument, limit, dtype, driver)


@pytest.mark.parametrize(("name", "argument"), INDEXED)
@dtypes
def test_one_bad_index_is_named(name, argument, dtype, driver):
    bad_indices.check_one_bad_index_is_named(name, argument, dtype, driver)


@pytest.mark.parametrize("case", bad_indices.GATED, ids=str)
@dtypes
def test_a_positive_log_gate_is_named(case, dtype, driver):
    bad_indices.check_a_positive_log_gate_is_named(case, dtype, driver)


def test_offsets_that_fall_end_the_scan(driver):
    bad_indices.check_offsets_that_fall_end_the_scan(driver)


def test_shared_and_full_slots_are_named(driver):
    bad_indices.check_shared_and_full_slots_are_named(driver)


def test_a_graph_that_fills_its_cache_makes_the_next_call_raise(gpu):
    q, (k_cache, v_cache) = torch.ones(1, 1, 1, 8).cuda(), torch.zeros(2, 1, 3, 1, 8).cuda()
    lengths, graph = torch.zeros(1, dtype=torch.int32, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pk.attention_decode(q, k_cache, v_cache, lengths, k=q, v=q)
        lengths += 1
    for steps in (3, 1):
        pk.rope(q)
        for _ in range(steps):
            graph.replay()
        torch.cuda.synchronize()
    x = torch.ones(1, 2, 1, 8).cuda()
    with pytest.raises(ValueError, match=r"attention_decode: cache_seqlens must .* got 3"):
        pk.rope(x, inplace=True)
    assert (x == 1).all()


def test_a_first_call_can_be_captured_and_a_last_fault_is_printed(gpu):
    script = (
        "import torch, polykern as pk\n"
        "x, ids = torch.ones(1, 8).cuda(), torch.tensor([[7]]).cuda()\n"
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): pk.moe_permute(x, ids, 4)\n"
        "graph.replay(); torch.cuda.synchronize()"
    )
    assert "moe_permute: experts must hold -1 or one of" in run_python("-c", script).stderr


@pytest.mark.parametrize(("name", "argument"), INDEXED)
def test_polykern_check_makes_bad_indices_raise(name, argument, gpu, memory, monkeypatch):
    monkeypatch.setenv("POLYKERN_CHECK", "1")
    case = case_named(name)
    arguments = arguments_of(case, GuardedDriver(gpu, memory))
    case.family.run(**arguments)
    arguments[argument].view(-1)[0 if argument == "block_table" else -1] = 10**6
    with pytest.raises(ValueError, match=rf"{argument} must .* got .*(1000000|99\d{{4}})"):
        case.family.run(**arguments)


def test_a_position_outside_the_table_gives_nan_in_that_token_only(gpu, driver):
    q, table = torch.randn(1, 3, 2, 8, device=gpu), torch.randn(5, 8, device=gpu)
    options = {"cos": table, "sin": table, "positions": torch.tensor([0, 5, 4], device=gpu)}
    y = assert_found("rope: positions must .* got 5", driver, lambda: pk.rope(q, **options))
    assert y.isnan().flatten(2).all(2).tolist() == [[False, True, False]]
    assert y[:, ::2].isfinite().all()


def test_mixed_devices_and_float64_are_refused(gpu):
    q = torch.randn(1, 3, 2, 8, device=gpu)
    with pytest.raises(ValueError, match=r"rope: positions must be on cuda:0 .* got cpu"):
        pk.rope(q, positions=torch.arange(3))
    with pytest.raises(TypeError, match=r"rope: q must be float32, .* got float64"):
        pk.rope(q.double())
