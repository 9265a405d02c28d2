import gc
import os
import sys
from pathlib import Path

import numpy as np
import oneflow as flow
import pytest

import polykern as pk
import polykern.oneflow
from helpers.common import EVERYWHERE, last_output, oneflow_launcher, run_python
from helpers.drop_ins import (
    check_composed_drop_ins,
    check_kvcache_drop_in,
    check_quantised_drop_ins,
)
from polykern._check.compare import measure, misses
from polykern._check.drivers import OneFlowDriver


def wkv_inputs(length=70):
    return [
        flow.randn(*shape, requires_grad=True)
        for shape in [(8,), (8,), (2, length, 8), (2, length, 8)]
    ]


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases(case):
    assert not misses(measure(case, "float32", OneFlowDriver()), "float32")


def test_the_built_in_takes_the_raw_decay_and_checks_its_sizes():
    inputs = wkv_inputs()
    assert np.array_equal(flow._C.wkv(2, 70, 8, *inputs).numpy(), pk.wkv(*inputs).y.numpy())
    with pytest.raises(ValueError, match=r"k must have shape \[B,T,C\] = \[2, 71, 8\]"):
        flow._C.wkv(2, 71, 8, *inputs)


def test_one_tensor_passed_twice_gets_both_gradients():
    w, _, k, _ = wkv_inputs()
    results = [
        flow.autograd.grad(pk.wkv(*inputs).y.square().sum(), (w, k))
        for inputs in ((w, w, k, k), (w * 1, w * 1, k * 1, k * 1))
    ]
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-6)


def test_views_and_the_gradient_of_a_sum():
    packed = flow.randn(2, 6, 5, 8, requires_grad=True)
    view = packed.transpose(1, 2)[:, :, 1:4]
    results = []
    for x in (view, view.contiguous()):
        y = pk.rope(x)
        results.append(
            [y.numpy(), flow.autograd.grad(y.sum(), packed, retain_graph=True)[0].numpy()]
        )
    np.testing.assert_equal(*results)


def test_writing_in_place_waits_for_earlier_readers():
    x, square = flow.randn(1, 512, 1, 512), flow.randn(1024, 1024)
    before, expected = x.numpy().copy(), pk.rope(x).numpy()
    slow_zero = (square @ square @ square).sum() * 0
    copy = x + slow_zero
    pk.rope(x, inplace=True)
    np.testing.assert_equal([copy.numpy(), x.numpy()], [before, expected])


def test_a_later_write_does_not_reach_back():
    inputs = [x.detach() for x in wkv_inputs()]
    expected = pk.wkv(*inputs).y.numpy()
    y = pk.wkv(*inputs).y
    inputs[3].zero_()
    assert np.array_equal(y.numpy(), expected)


def test_graphs_are_freed():
    def resident_megabytes():
        flow._oneflow_internal.eager.Sync()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    decay, k = flow.randn(512, requires_grad=True), flow.randn(4, 512, 512, requires_grad=True)
    gc.disable()
    try:
        sizes = []
        for step in range(120):
            y = pk.wkv(decay, decay, k * 1, k).y
            if step % 2:
                y.sum().backward()
            sizes.append(resident_megabytes())
    finally:
        gc.enable()
    assert sizes[-1] - sizes[20] < 100  # A leak would keep 4 MB or more a step.


def test_a_second_derivative_raises():
    inputs = wkv_inputs()
    with pytest.raises(Exception, match="has no second derivative"):
        flow.autograd.grad(pk.wkv(*inputs).y.square().sum(), inputs, create_graph=True)


def test_the_policy_decides_under_autocast(policy):
    policy["wkv", "float16"] = "float32"
    for half, expected in ((flow.float16, flow.float32), (flow.bfloat16, flow.bfloat16)):
        decay, first, k, v = wkv_inputs()
        v = v.to(half)
        # What flow.autocast sets, which it refuses to do on a CPU.
        mode = flow._oneflow_internal.AutoCastMode("cpu", half, True, False)
        y, state = pk.wkv(decay, first, k, v)
        del mode
        y.float().sum().backward()
        assert (y.dtype, state.dtype, k.grad.dtype) == (expected, flow.float32, flow.float32)


@pytest.mark.parametrize("ranks", [2, 4])
def test_global_tensors(ranks):
    # Rank 0 serves OneFlow's barriers. If it exits before its last replies are out, the others
    # abort, so each rank's report decides and the exit status doesn't.
    run = run_python(
        *oneflow_launcher(ranks),
        Path(__file__).with_name("oneflow_ranks.py"),
        env={"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    assert run.stdout.count("all layouts agree") == ranks, last_output(run)


def test_dropout_follows_the_generator():
    driver, outputs = OneFlowDriver(), []
    q = driver.tensor(np.random.default_rng(0).normal(size=(1, 9, 2, 4)), "float32")
    for _ in range(2):
        flow.manual_seed(0)
        outputs += [driver.array(pk.attention(q, q, q, dropout=0.5)) for _ in range(2)]
    assert np.array_equal(outputs[0], outputs[2]) and not np.array_equal(outputs[0], outputs[1])


def test_flash_attn_with_kvcache_takes_oneflows_tensors():
    check_kvcache_drop_in(flow.tensor)


def test_the_quantised_drop_ins_take_oneflows_tensors():
    check_quantised_drop_ins(flow.tensor)


def test_the_composed_drop_ins():
    check_composed_drop_ins(flow.tensor)
