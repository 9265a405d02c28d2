from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import polykern as pk
from helpers.common import EVERYWHERE, arguments_of, run_script
from polykern._check.case import Case
from polykern._check.drivers import TorchDriver
from polykern.ops.attention import cases as attention
from polykern.ops.batch_norm import cases as batch_norm
from polykern.ops.experts import cases as experts
from polykern.ops.kda import cases as kda
from polykern.ops.linear import cases as linear
from polykern.ops.moe import cases as moe
from polykern.ops.nms import cases as nms
from polykern.ops.rope import cases as rope
from polykern.ops.routing import cases as routing
from polykern.ops.wkv import cases as wkv

# Large enough to be split between threads and between blocks.
BUSY = [
    Case(wkv.WKV, "batch of 64", wkv.inputs(64, 300, 100, state=True)),
    Case(wkv.WKV, "one long row", wkv.inputs(1, 9000, 200)),
    Case(rope.ROPE, "long", rope.inputs((2, 500), (8, 2), 64)),
    Case(moe.DISPATCH, "busy", moe.dispatch(3000, 64, 96, 4, 150)),
    Case(moe.COMBINE, "busy", moe.combine(2000, 4, 200)),
    Case(experts.EXPERTS, "busy", experts.layer(400, 2, 3, 400, 520, bias=True)),
    Case(experts.QUANTIZED_EXPERTS, "busy", experts.layer(9, 2, 3, 512, 640, scheme=(4, 128))),
    Case(routing.ROUTE, "busy", routing.route(3000, 64, 4, groups=4, top_groups=2)),
    Case(batch_norm.BATCH_NORM, "busy planes", batch_norm.inputs(64, 10, 30, 31)),
    Case(batch_norm.BATCH_NORM, "busy rows", batch_norm.inputs(64, 300, 40, channel_axis=-1)),
    Case(nms.NMS, "busy", nms.inputs(2, 20, 3000, levels=64, score_threshold=0.9)),
    Case(kda.KDA, "batch of 64", kda.inputs(64, 70, heads=(1, 2), sizes=(16, 16), gate="softplus")),
    Case(kda.KDA, "one long head", kda.inputs(1, 1600, heads=(1, 1), sizes=(16, 136))),
    Case(
        attention.ATTENTION,
        "two heads",
        attention.inputs(1, 500, 900, causal=True, dropout=0.1, seed=3),
    ),
    Case(attention.ATTENTION, "many keys", attention.inputs(2, 300, 1500, (4, 2), (128, 128))),
    Case(
        attention.ATTENTION,
        "sliding",
        attention.inputs(1, 1200, 1200, (6, 1), (64, 64), window=(500, 0)),
    ),
    Case(attention.DECODE, "shares", attention.cached([3000, 50, 1200], 1, 1)),
    Case(linear.A8W8, "busy", linear.layer((200,), 600, 512)),
    Case(linear.WEIGHT_ONLY, "split sums", linear.layer((5,), 500, 4096, 4, 128)),
    Case(linear.WEIGHT_ONLY, "busy", linear.layer((300,), 600, 512)),
    Case(linear.MATMUL, "busy", linear.factors((300,), 600, 512)),
]


def outputs_and_grads(case, arguments):
    if case.family is attention.ATTENTION:
        arguments = arguments | {"deterministic": True}
    outputs = list(case.family.run(**arguments).values())
    tracked = [x for x in outputs if x.requires_grad]
    inputs = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    grads = (
        torch.autograd.grad(tracked, inputs, [x.detach().sin() for x in tracked]) if tracked else ()
    )
    return [x.detach() for x in (*outputs, *grads)]


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", BUSY, ids=str)
def test_the_cpu_thread_count_changes_no_bits(case, cpu):
    arguments = arguments_of(case, TorchDriver(), needs_grad=True)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            assert pk._native.info().threads == threads
            results.append(outputs_and_grads(case, arguments))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize("case", BUSY, ids=str)
def test_calls_from_several_threads(case, device):
    arguments = arguments_of(case, TorchDriver(device), needs_grad=True)
    expected = outputs_and_grads(case, arguments)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: outputs_and_grads(case, arguments), range(8)))
    assert_same_bits(results, [expected] * 8)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_forked_child_runs_after_its_parent_used_threads(library, cpu):
    script = f"""
        import os, signal, {library}, numpy as np, polykern as pk
        x = np.random.default_rng(0).normal(size=(4, 500, 8, 64)).astype(np.float32)
        expected = pk.rope(x)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(0 if np.array_equal(pk.rope(x), expected) else 1)
        print(os.wait()[1], np.array_equal(pk.rope(x), expected))
    """
    assert run_script(script, {"POLYKERN_NUM_THREADS": "3"}) == "0 True"


@pytest.mark.parametrize("case", BUSY, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_repeats_beside_a_busy_stream_give_the_same_bits(case, dtype, gpu):
    arguments = arguments_of(case, TorchDriver(gpu), dtype, needs_grad=True)
    expected = outputs_and_grads(case, arguments)
    busy, noise = torch.cuda.Stream(), torch.randn(2048, 2048, device=gpu)
    for _ in range(20):
        with torch.cuda.stream(busy):
            noise @ noise
        assert_same_bits(outputs_and_grads(case, arguments), expected)


def floats_of(arguments):
    return [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]


@pytest.mark.parametrize("case", BUSY, ids=str)
def test_work_is_queued_on_the_current_stream(case, gpu):
    arguments = arguments_of(case, TorchDriver(gpu), needs_grad=True)
    expected = outputs_and_grads(case, arguments)
    late = floats_of(arguments)[0].detach()
    values = late.clone()
    late.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(values)
        results = outputs_and_grads(case, arguments)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.parametrize("case", [*EVERYWHERE, *BUSY], ids=str)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_replays_after_its_inputs_and_indices_change(case, dtype, gpu):
    arguments = arguments_of(case, TorchDriver(gpu), dtype, needs_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = outputs_and_grads(case, arguments)
    distinct = ("rows", "state_indices", "draft_indices")
    for _ in range(2):
        for tensor in filter(torch.is_tensor, arguments.values()):
            if tensor.is_floating_point():
                tensor.detach().mul_(0.9)
            elif any(tensor is arguments.get(name) for name in distinct):
                tensor.sub_(1).clamp_(min=-1)
            elif tensor is arguments.get("labels"):
                tensor.copy_(torch.where(tensor % 3 == 0, -100, tensor - (tensor > 0).long()))
            elif tensor.dtype == torch.bool:
                tensor.logical_not_()
            elif tensor is arguments.get("block_table"):
                pages = len(arguments.get("k_cache", arguments.get("k")))
                tensor.copy_(torch.where(tensor < 0, tensor, pages - 1 - tensor))
            else:
                tensor.floor_divide_(2)
        graph.replay()
        fresh = {
            n: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
            for n, x in arguments.items()
        }
        assert_same_bits(results, outputs_and_grads(case, fresh))


def test_tensors_on_a_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = BUSY[0]
    results = [
        outputs_and_grads(case, arguments_of(case, TorchDriver(device), needs_grad=True))
        for device in ("cuda:0", "cuda:1")
    ]
    assert torch.cuda.current_device() == 0
    assert_same_bits([x.to("cuda:0") for x in results[1]], results[0])


def test_a_forked_worker_may_be_the_first_to_import_polykern(cpu):
    script = """
        import multiprocessing, numpy as np, torch
        torch.set_num_threads(2)
        torch.randn(1000, 1000).add(1)

        def work():
            import polykern as pk
            q = np.ones((1, 300, 4, 64), "f")
            return pk.attention(q, q, q).mean()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(round(pool.apply_async(work).get(60)))
    """
    assert run_script(script) == "1"


def test_threads_that_need_different_amounts_of_shared_memory_do_not_disturb_each_other(gpu):
    def work(count):
        x, gates = torch.ones(64, 8, device=gpu), torch.rand(64, count, device=gpu)
        q = torch.ones(1, 70, 1, count // 4, device=gpu)
        counts = [pk.moe_dispatch(x, gates, 2).offsets[-1] for _ in range(200)]
        outs = [pk.kda(q, q, q, -q, q[..., 0], l2norm=True).out for _ in range(200)]
        return all(count == 128 for count in counts) and all(torch.equal(y, outs[0]) for y in outs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1024, 64, 800, 512]))
