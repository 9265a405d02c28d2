"""On Hopper, bfloat16 heads of 64 and 128 have kernels of their own. These tests give them the
cases that are written for small heads."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

import polykern as pk
from helpers import locality
from helpers.guarded import LAYOUTS, GuardedDriver
from polykern._check.case import Case
from polykern._check.compare import measure, misses
from polykern.ops.kda import cases as kda

SIZES = (64, 128)


def resized(case, keys, values):
    build = partial(case.build, sizes=(keys, values))
    return replace(case, name=f"{case.name}, {keys} by {values}", build=build)


def suits(case):
    is_about_sizes = " of 128" in case.name or case.name.startswith(("odd", "heads of"))
    return "bfloat16" in case.dtypes and not is_about_sizes and "16384" not in case.name


def crowded(name, **options):
    """With heads enough that a block takes all of a head's values, and several stretches."""
    return Case(kda.KDA, f"many heads, {name}", kda.inputs(1, 130, heads=(70, 70), **options))


SQUARE = [
    *filter(suits, kda.CASES),
    crowded("a gate a channel", gate="softplus"),
    crowded("a gate a head", gate="softplus", per_head=True),
]
WIDE = ("softplus", "packed", "padded spans", "a gate a head and spans")
CASES = [
    *(resized(x, size, size) for size in SIZES for x in SQUARE),
    *(resized(x, size, 2 * size) for size in SIZES for x in kda.CASES if x.name in WIDE),
]


@pytest.fixture
def on_gpu(gpu, memory):
    return GuardedDriver(gpu, memory)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_matches_the_reference(case, on_gpu):
    with nullcontext() if "draft" in case.name else pk.use_kernel("gpu_tensor_cores"):
        for edge in ("start", "end"):
            with on_gpu.memory.at_edge(edge):
                assert not misses(measure(case, "bfloat16", on_gpu), "bfloat16"), edge


@pytest.mark.parametrize("case", [x for x in CASES if x.everywhere], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_views_match_the_reference(case, layout, gpu, memory):
    assert not misses(measure(case, "bfloat16", GuardedDriver(gpu, memory, [layout])), "bfloat16")


@pytest.mark.parametrize(
    "case", [resized(x, n, n) for n in SIZES for x in locality.WIDE_RANGES], ids=str
)
def test_each_output_is_right_for_its_own_size(case, on_gpu):
    locality.check_each_output_is_right_for_its_own_size(case, on_gpu)


@pytest.mark.parametrize("kept", [5, 21, 42, 61])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("per_head", [False, True])
def test_later_tokens_leave_earlier_outputs_alone(per_head, size, kept, on_gpu):
    locality.check_later_tokens_leave_earlier_outputs_alone(
        per_head, "bfloat16", on_gpu, size, kept
    )


def random_tokens(rows, length, heads, size, per_head, device):
    """With two value heads for each query head."""
    channels = [(heads // 2, size)] * 2 + [(heads, size), (heads,) if per_head else (heads, size)]
    return [
        torch.randn(rows, length, *shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in (*channels, (heads,))
    ]


def both_passes(tokens, **options):
    gates = {"gate": "sigmoid", "lower_bound": -0.2, "beta_sigmoid": True}
    out = pk.kda(*tokens, l2norm=True, **gates, **options).out
    return [out.detach(), *torch.autograd.grad(out, tokens, tokens[2].detach())]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(
    ("rows", "length", "heads"), [(1, 5003, 48), (3, 2100, 24), (1, 3000, 96), (1, 32700, 16)]
)
def test_scans_that_start_before_their_records_end_wait_for_them(
    rows, length, heads, per_head, size, gpu
):
    """A packed batch's scan never starts early. New tokens each time make old records wrong."""
    offsets = torch.arange(rows + 1, device=gpu) * length
    tokens = random_tokens(rows, length, heads, size, per_head, gpu)
    both_passes(tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both_passes(tokens)
    for _ in range(3):
        for x in tokens:
            x.detach().normal_()
        graph.replay()
        eager = both_passes(tokens)
        packed = both_passes([x.flatten(0, 1)[None] for x in tokens], cu_seqlens=offsets)
        for expected, *got in zip(packed, eager, replayed, strict=True):
            assert all(torch.equal(x.flatten(), expected.flatten()) for x in got)


@pytest.mark.parametrize("per_head", [False, True])
def test_padded_rows_need_no_records_of_their_padding(per_head, gpu):
    bounds = [(0, 3000), (1777, 3000), (5, 5), (40, 1300)]
    tokens = random_tokens(len(bounds), 3000, 12, 128, per_head, gpu)
    padded = both_passes(tokens, valid=torch.tensor(bounds, device=gpu))
    for row, (begin, end) in enumerate(bounds):
        alone = both_passes([x[row : row + 1, begin:end] for x in tokens])
        for got, expected in zip(padded, alone, strict=True):
            assert (
                got[row, begin:end] - expected[0]
            ).float().norm() <= 2e-3 * expected.float().norm()
