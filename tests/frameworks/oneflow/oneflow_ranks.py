"""Run on each rank by test_oneflow.py: global tensors must give what local ones do."""

import os

import numpy as np
import oneflow as flow
import pytest

import polykern as pk
import polykern.oneflow
from helpers.layers import assert_close
from helpers.oneflow_graphs import Calling, Graph, graph_cases, misses_in_a_graph
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses, rounded_arguments
from polykern._check.drivers import OneFlowDriver

RANKS = list(range(flow.env.get_world_size()))
EVERYONE = flow.placement("cpu", RANKS)
WHOLE, BY_BATCH, BY_HEAD = flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(2)


class GlobalDriver(OneFlowDriver):
    """Tensors with three or more axes get `sbp` if they can, and the rest are broadcast."""

    def __init__(self, placement, sbp):
        super().__init__()
        self.placement, self.sbp = placement, sbp

    def tensor(self, array, dtype, needs_grad=False):
        # OneFlow aborts if it is asked to split an axis of one element.
        single = [flow.sbp.split(axis) for axis, size in enumerate(array.shape) if size < 2]
        sbp = [x if array.ndim >= 3 and x not in single else WHOLE for x in self.sbp]
        whole = super().tensor(array, dtype).to_global(EVERYONE, WHOLE)
        return whole.to_global(self.placement, sbp).requires_grad_(needs_grad)

    def array(self, tensor):
        return super().array(tensor.detach().to_global(EVERYONE, WHOLE).to_local())


def with_whole_pools(run):
    """Any rank's sequences may index any row, so a pool can't be split."""

    def whole(name, x):
        # One without indices may be split only as the tokens are, so they are made whole too.
        is_pool = name in ("state", "k_cache", "v_cache", "q", "x")
        return x.to_global(sbp=[WHOLE] * len(x.sbp)) if is_pool else x

    return lambda **arguments: run(**{name: whole(name, x) for name, x in arguments.items()})


def check_layouts():
    # OneFlow can't split an axis over more ranks than it has rows, and some cases have two.
    if len(RANKS) == 2:
        layouts = [(EVERYONE, [sbp]) for sbp in (WHOLE, BY_BATCH, flow.sbp.split(1), BY_HEAD)]
    else:
        layouts = [
            (flow.placement("cpu", [2, 3]), [BY_BATCH]),  # One stage of a pipeline.
            (
                flow.placement("cpu", [[0, 1], [2, 3]]),
                [BY_BATCH, BY_HEAD],
            ),  # Data and tensor parallel.
        ]
    for placement, sbp in layouts:
        for case in CASES:
            if case.everywhere and not case.name.startswith("no "):
                decodes = case.family.name.endswith("_decode")
                run = with_whole_pools(case.family.run) if decodes else None
                missed = misses(
                    measure(case, "float32", GlobalDriver(placement, sbp), run), "float32"
                )
                assert not missed, (str(case), placement, sbp, missed)


def check_that_the_batch_stays_split():
    driver, random = GlobalDriver(EVERYONE, [BY_BATCH]), np.random.default_rng(0)
    w, k = (driver.tensor(random.normal(size=s), "float32", True) for s in ((8,), (5, 9, 8)))
    y = flow._C.wkv(5, 9, 8, w, w, k, k)
    y.sum().backward()
    assert y.sbp == k.grad.sbp == (BY_BATCH,)
    assert w.grad.sbp == (WHOLE,)

    x = driver.tensor(random.normal(size=(5, 4, 2, 8)), "float32")
    expected = driver.array(pk.rope(x))
    assert np.array_equal(driver.array(pk.rope(x, inplace=True)), expected)
    with pytest.raises(ValueError, match="q is written in place, so its sbp must be"):
        pk.rope(x.to_global(sbp=flow.sbp.split(1)), inplace=True)
    with pytest.raises(TypeError, match="positions must be global"):
        pk.rope(x, positions=flow.arange(3))


def has_even_shares(case):
    shapes = [np.shape(x) for x in rounded_arguments(case, "float32").values()]
    return all(shape[0] % 2 == shape[2] % 2 == 0 for shape in shapes if len(shape) >= 3)


def check_graphs():
    placement = EVERYONE if len(RANKS) == 2 else flow.placement("cpu", [[0, 1], [2, 3]])
    layouts = [[BY_BATCH], [BY_HEAD]] if len(RANKS) == 2 else [[BY_BATCH, BY_HEAD]]
    cases = [case for case in graph_cases() if not case.name.startswith("no ")]
    if len(RANKS) == 4:  # OneFlow aborts when a graph gathers uneven shares of two axes.
        cases = [case for case in cases if has_even_shares(case)]
    assert cases
    for sbp in layouts:
        for case in {case.family.name: case for case in cases[::-1]}.values():
            assert not misses_in_a_graph(case, GlobalDriver(placement, sbp)), (str(case), sbp)


def tensor_parallel_block(m, x):
    """Nothing here may gather the channels, which are four heads of eight."""
    y = flow._C.wkv(3, 9, 32, m.decay, m.decay, x, x)
    y = pk.glu(pk.causal_conv1d(y, m.taps).y, x)
    heads = y.reshape(3, 9, 4, 8)
    q, k = pk.rope(heads, heads * 2, norm_weights=[m.scale, m.scale])
    mixed = pk.kda(
        q,
        k,
        heads,
        heads,
        heads.mean(3),
        l2norm=True,
        gate="softplus",
        A_log=m.rate,
        dt_bias=m.decay,
        beta_sigmoid=True,
    ).out
    out = pk.rms_norm(pk.attention(q, k, mixed, causal=True), m.scale, gate=q)
    assert not x.is_global or y.sbp == mixed.sbp == out.sbp == (BY_HEAD,)
    return [out.square().sum()]


def check_that_heads_stay_split():
    random, local = np.random.default_rng(0), OneFlowDriver()
    shapes = {"decay": (32,), "taps": (32, 4), "rate": (4,), "scale": (8,), "x": (3, 9, 32)}
    values = {name: local.tensor(random.normal(size=s), "float32") for name, s in shapes.items()}
    x = values.pop("x")
    expected = Calling(tensor_parallel_block, values)
    expected(x)[0].backward()

    def shared(tensor, sbp):
        return tensor.clone().to_global(EVERYONE, WHOLE).to_global(sbp=sbp)

    for in_graph in (False, True):
        split = {k: shared(v, WHOLE if k == "scale" else BY_BATCH) for k, v in values.items()}
        module = Calling(tensor_parallel_block, split)
        if in_graph:
            Graph(module, 1.0)(shared(x, BY_HEAD))
        else:
            module(shared(x, BY_HEAD))[0].backward()
        for name, value in values.items():
            weight = getattr(module, name)
            grad = value.numpy() - weight.numpy() if in_graph else weight.grad.numpy()
            assert_close(grad, getattr(expected, name).grad.numpy())


Graph.kept = []
check_layouts()
check_graphs()
if len(RANKS) == 2:
    check_that_heads_stay_split()
check_that_the_batch_stays_split()
flow.comm.barrier()  # A crash in work that is still queued must come before the report.
print("all layouts agree", flush=True)
flow.comm.barrier()  # No rank may exit until all have reported.
os._exit(0)
