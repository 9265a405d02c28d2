"""Every pair of attention's options, in each form that a kernel is built in."""

from itertools import combinations_with_replacement

import pytest
import torch

import polykern as pk
from families import kernels_for
from polykern._check.case import Case
from polykern._check.compare import measure, misses
from polykern.ops.attention import cases

QUERIES, KEYS = 150, 290


def options_for(heads):
    return {
        "causal": {"causal": True},
        "window": {"window": (100, 20)},
        "negative scale": {"scale": -0.1},
        "softcap": {"softcap": 4.0},
        "alibi": {"alibi_slopes": cases._slopes(heads)},
        "sinks": {"sinks": cases._sinks(heads)},
        "dropout": {"dropout": 0.2, "seed": 5},
        "deterministic": {"deterministic": True},
        "padded": {"valid": [[37, 270]]},
        "packed": {"cu_seqlens_q": [0, 9, 9, 145], "cu_seqlens_k": [0, 70, 75, 283]},
        "boolean mask": {"mask": cases._keeps(heads, QUERIES, KEYS)},
        "added mask": {"mask": cases._bias(QUERIES, KEYS)},
    }


OPTIONS = options_for(4)
EXCLUSIVE = [{"packed", "padded"}, {"packed", "boolean mask", "added mask"}]
PAIRS = [
    (a, b)
    for a, b in combinations_with_replacement(OPTIONS, 2)
    if a == b or not any({a, b} <= names for names in EXCLUSIVE)
]
SIZES = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]


def assert_right_at_both_edges(case, driver):
    for kernel in kernels_for(case, driver.device, "bfloat16")[
        : 2 if driver.device != "cpu" else 1
    ]:
        for dtype, edge in (("bfloat16", "start"), ("float16", "end")):
            with pk.use_kernel(kernel), driver.memory.at_edge(edge):
                assert not misses(measure(case, dtype, driver), dtype), (kernel, dtype)


def sizes_for(driver):
    """The CPU has one form for all."""
    return SIZES if driver.device != "cpu" else [(24, 40)]


@pytest.mark.parametrize("pair", PAIRS, ids=" and ".join)
def test_two_options_match_the_reference(pair, driver):
    # The sinks' gradient is one sum for each head, and a few sums may all cancel by chance.
    heads = 10 if "sinks" in pair else 4
    options = options_for(heads)[pair[0]] | options_for(heads)[pair[1]]
    family = cases.WITH_MASK_LIKE_Q if PAIRS.index(pair) % 2 else cases.ATTENTION
    for sizes in sizes_for(driver):
        build = cases.inputs(1, QUERIES, KEYS, (heads, 2), sizes, **options)
        assert_right_at_both_edges(Case(family, f"{pair}, {sizes}", build), driver)


@pytest.mark.parametrize("option", list(OPTIONS)[:7])
def test_pages_with_an_option_match_the_reference(option, driver):
    for sizes, page in zip(sizes_for(driver), (16, 256, 32, 48, 80), strict=False):
        build = cases.paged(
            [140, 1, 0, 5], [300, 1400, 9, 5], (4, 2), sizes, page, **OPTIONS[option]
        )
        assert_right_at_both_edges(Case(cases.PAGED, f"{option}, {sizes}", build), driver)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_many_short_sequences_take_a_small_multiple_of_the_memory_of_q(size, gpu):
    *inputs, grad = torch.randn(4, 16384, 16, size, dtype=torch.bfloat16, device=gpu)
    inputs = [x.requires_grad_() for x in inputs]
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.arange(0, 16385, 4, device=gpu))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(pk.attention(*inputs, **offsets, causal=True), inputs, grad)
    assert torch.cuda.max_memory_allocated() - before < 12 * grad.nbytes


def test_a_mask_that_needs_no_gradient_gets_none(device):
    q, mask = torch.randn(2, 30, 2, 8, device=device, requires_grad=True), torch.randn(30, 30)
    pk.attention(q, q, q, mask=(mask := mask.to(device))).sum().backward()
    assert mask.grad is None and q.grad.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": None, "cu_seqlens_k": None}, "(q|block_table) must"),
        ({"cu_seqlens_k": torch.tensor([0, 33])}, "cu_seqlens_k must give no sequence more"),
        ({"block_table": torch.tensor([[0, 3]])}, "block_table must name one of the 3 pages"),
        ({"block_table": torch.zeros(2, 2).int()}, r"block_table must have shape"),
        (dict.fromkeys("kv", torch.ones(3, 20, 1, 8)), "k must have pages of a multiple of 16"),
        ({"q": torch.ones(5, 2, 8, requires_grad=True)}, "q has no gradient here"),
        ({"sinks": torch.ones(3)}, "sinks must have shape"),
    ],
)
def test_a_bad_paged_call_is_named(changes, message, cpu):
    arguments = dict.fromkeys("kv", torch.ones(3, 16, 1, 8)) | {
        "q": torch.ones(5, 2, 8),
        "cu_seqlens_q": torch.tensor([0, 5]),
        "cu_seqlens_k": torch.tensor([0, 20]),
        "block_table": torch.tensor([[0, 2]]),
    }
    with pytest.raises(ValueError, match=f"attention: {message}"):
        pk.attention(**arguments | changes)
