"""On Hopper, bfloat16 heads of 128 have kernels of their own. These tests give them the cases that
are written for small heads."""

from dataclasses import replace
from functools import partial

import pytest

import polykern as pk
from helpers import locality
from helpers.guarded import LAYOUTS, GuardedDriver
from polykern._check.case import Case
from polykern._check.compare import measure, misses
from polykern.ops.kda import cases as kda


def widened(case, values=128):
    return replace(case, build=partial(case.build, sizes=(128, values)))


def suits(case):
    """One is too long for its reference. In another, each head's parameters get a gradient that
    cancels to a tenth of its terms, so that bfloat16 leaves it an error of 2e-2."""
    left_out = ("one key 16384 times", "a gate a head, packed")
    return "bfloat16" in case.dtypes and " of 128" not in case.name and case.name not in left_out


def crowded(name, **options):
    """With heads enough that a block takes all of a head's values, and several stretches."""
    return Case(kda.KDA, f"many heads, {name}", kda.inputs(1, 130, heads=(70, 70), **options))


CASES = [
    *(widened(x) for x in kda.CASES if suits(x) and not x.name.startswith(("odd", "heads of"))),
    widened(crowded("a gate a channel", gate="softplus")),
    widened(crowded("a gate a head", gate="softplus", per_head=True)),
    *(
        replace(widened(x, 256), name=f"{x.name}, 256 values")
        for x in kda.CASES
        if x.name in ("softplus", "packed", "padded spans", "a gate a head and spans")
    ),
]


@pytest.fixture
def on_gpu(gpu, memory):
    return GuardedDriver(gpu, memory)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_matches_the_reference(case, on_gpu):
    kernel = None if "draft" in case.name else "gpu_tensor_cores"
    override = pk._kernel_choice.Override(kernel, None)
    for edge in ("start", "end"):
        with pk._kernel_choice.overriding(override), on_gpu.memory.at_edge(edge):
            assert not misses(measure(case, "bfloat16", on_gpu), "bfloat16"), edge


@pytest.mark.parametrize("case", [x for x in CASES if x.everywhere], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_views_match_the_reference(case, layout, gpu, memory):
    assert not misses(measure(case, "bfloat16", GuardedDriver(gpu, memory, [layout])), "bfloat16")


@pytest.mark.parametrize("case", [*map(widened, locality.WIDE_RANGES)], ids=str)
def test_each_output_is_right_for_its_own_size(case, on_gpu):
    locality.check_each_output_is_right_for_its_own_size(case, on_gpu)


@pytest.mark.parametrize("kept", [5, 21, 42, 61])
@pytest.mark.parametrize("per_head", [False, True])
def test_later_tokens_leave_earlier_outputs_alone(per_head, kept, on_gpu):
    locality.check_later_tokens_leave_earlier_outputs_alone(per_head, "bfloat16", on_gpu, 128, kept)
