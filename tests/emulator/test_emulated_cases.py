"""The portable GPU kernels against the float64 references, on the small cases."""

import zlib
from contextlib import nullcontext

import numpy as np
import pytest

import polykern as pk
from families import FORWARD_ONLY, kernels_for
from helpers.common import EVERYWHERE
from helpers.guarded import LAYOUTS, GuardedDriver, stacks_transposed
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses
from polykern.ops.experts import cases as experts

MOST_ELEMENTS = 300_000


def is_small(case):
    arguments = case.build(case.generator("inputs")).values()
    return sum(np.size(x) for x in arguments) <= MOST_ELEMENTS


def dtypes_of(case):
    """Most cases take one dtype each, since the emulator is slow."""
    dtypes = [dtype for dtype in case.dtypes if dtype != "float64"]
    return dtypes if case.everywhere else [dtypes[zlib.crc32(str(case).encode()) % len(dtypes)]]


@pytest.mark.parametrize("case", [*filter(is_small, CASES)], ids=str)
def test_every_kernel_matches_the_reference(case, driver):
    for dtype in dtypes_of(case):
        for kernel in kernels_for(case, "cuda", dtype):
            with nullcontext() if kernel in FORWARD_ONLY else pk.use_kernel(kernel):
                assert not misses(measure(case, dtype, driver), dtype), (kernel, dtype)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_views_match_the_reference(case, driver):
    driver = GuardedDriver(driver.device, driver.memory, LAYOUTS)
    assert not misses(measure(case, "bfloat16", driver), "bfloat16")


@pytest.mark.parametrize("case", [*filter(is_small, experts.CASES)], ids=str)
def test_transposed_stacks_match_the_reference(case, driver):
    driver, dtype = (
        GuardedDriver(driver.device, driver.memory, [stacks_transposed]),
        dtypes_of(case)[-1],
    )
    assert not misses(measure(case, dtype, driver), dtype)
