"""Run on each rank by test_oneflow.py: global tensors must give what local ones do."""

import numpy as np
import oneflow as flow
import pytest

import polykern as pk
import polykern.oneflow
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses
from polykern._check.drivers import OneFlowDriver

RANKS = list(range(flow.env.get_world_size()))
EVERYONE = flow.placement("cpu", RANKS)
WHOLE, BY_BATCH = flow.sbp.broadcast, flow.sbp.split(0)


class GlobalDriver(OneFlowDriver):
    """Tensors with three or more axes get `sbp`, and the rest are broadcast."""

    def __init__(self, placement, sbp):
        super().__init__()
        self.placement, self.sbp = placement, sbp

    def tensor(self, array, dtype, needs_grad=False):
        # OneFlow aborts if it is asked to split an axis of one element.
        one_head = self.sbp == [flow.sbp.split(1)] and array.shape[1:2] == (1,)
        sbp = self.sbp if array.ndim >= 3 and not one_head else [WHOLE] * len(self.sbp)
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
        layouts = [(EVERYONE, [sbp]) for sbp in (WHOLE, BY_BATCH, flow.sbp.split(1))]
    else:
        layouts = [
            (flow.placement("cpu", [2, 3]), [BY_BATCH]),  # One stage of a pipeline.
            (
                flow.placement("cpu", [[0, 1], [2, 3]]),
                [BY_BATCH, WHOLE],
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


check_layouts()
check_that_the_batch_stays_split()
print("all layouts agree", flush=True)
