"""Indices that the CPU refuses. A GPU runs on with them, and a later call raises."""

from contextlib import suppress

import pytest
import torch

import polykern as pk
from helpers.common import arguments_of, case_named
from polykern._check.case import Case
from polykern.ops.kda import cases as kda

INDEXED = [
    ("wkv-packed", "cu_seqlens"),
    ("wkv-padded", "valid"),
    ("rope-positions, halves", "positions"),
    ("moe_permute-dropless", "experts"),
    ("moe_permute-capacity", "experts"),
    ("moe_combine-weighted", "rows"),
    ("grouped_matmul-plain", "offsets"),
    ("moe_experts-plain", "experts"),
    ("moe_experts-GPT-OSS", "experts"),
    ("kda-packed", "cu_seqlens"),
    ("kda-packed spans", "cu_seqlens"),
    ("kda-padded spans", "valid"),
    ("kda_decode-packed", "cu_seqlens"),
    ("kda_decode-pool", "state_indices"),
    ("kda_decode-padded", "valid"),
    ("kda_decode-drafts", "draft_indices"),
    ("kda_decode-prefill", "state_indices"),
    ("causal_conv1d-packed", "cu_seqlens"),
    ("causal_conv1d-padded", "valid"),
    ("causal_conv1d_decode-packed", "cu_seqlens"),
    ("causal_conv1d_decode-pool", "state_indices"),
    ("cross_entropy-plain", "labels"),
    ("linear_cross_entropy-plain", "labels"),
    ("rope-head norm, packed, halves", "positions"),
    ("attention-long and packed", "cu_seqlens_q"),
    ("attention-long, packed and in order", "cu_seqlens_q"),
    ("attention-long, packed and in order", "cu_seqlens_k"),
    ("attention-long and padded", "valid"),
    ("attention-heads of 256, long and packed", "cu_seqlens_q"),
    ("attention-few packed queries on many keys", "cu_seqlens_q"),
    ("attention-few packed queries on many keys", "cu_seqlens_k"),
    ("attention-mask of blocks, and heads of 256", "valid"),
    ("paged attention-causal", "cu_seqlens_k"),
    ("paged attention-causal", "block_table"),
    ("attention_decode-long", "cache_seqlens"),
    ("attention_decode-long and paged", "cache_seqlens"),
    ("attention_decode-chunk of a prompt", "cache_seqlens"),
    ("attention_decode-long and paged", "block_table"),
    ("attention_decode-chunk of a paged prompt", "block_table"),
]


def settle(device):
    if device == "cuda":
        torch.cuda.synchronize()
    pk.raise_gpu_errors()


def assert_found(message, driver, call):
    """The fault is reported once, and the call itself does not raise."""
    result = call()
    with pytest.raises(ValueError, match=f"{message}.* an earlier call"):
        settle(driver.device)
    settle(driver.device)
    return result


def check_random_indices_do_no_harm(name, argument, limit, dtype, driver):
    torch.manual_seed(limit % 1000)
    case = case_named(name)
    arguments = arguments_of(case, driver, dtype, needs_grad=True)
    indices = torch.randint(-limit // 4, limit, arguments[argument].shape)
    indices[0] = -2
    arguments[argument] = indices.to(driver.device)
    # A length that is wrong but possible may reach a page that the table lacks.
    message = f"({argument}|block_table) must"
    results = assert_found(message, driver, lambda: case.family.run(**arguments))
    if outputs := [x for x in results.values() if x.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
    with suppress(ValueError):
        settle(driver.device)
    driver.memory.assert_intact()


def check_one_bad_index_is_named(name, argument, dtype, driver):
    case = case_named(name)
    arguments = arguments_of(case, driver, dtype)
    case.family.run(**arguments)
    settle(driver.device)
    indices = arguments[argument]
    # A window may hide one page, but not all of a row's.
    (indices[0] if argument == "block_table" else indices.view(-1)[-1]).fill_(10**6)
    # The length of a paged sequence is what is wrong with it.
    message = f"{case.family.name.split()[-1]}: {argument} must .* got (1000000|99\\d{{4}})"
    assert_found(message, driver, lambda: case.family.run(**arguments))


def check_offsets_that_fall_end_the_scan(driver):
    """With these, two tiles disagree on whether one of them has anything to post."""
    decay, k = (torch.randn(shape).to(driver.device).requires_grad_() for shape in (32, (2048, 32)))
    offsets = torch.tensor([0, 1000, 1012, 1014, 0, 2048], device=driver.device)
    y = assert_found(
        "wkv: cu_seqlens", driver, lambda: pk.wkv(decay, decay, k, k, cu_seqlens=offsets).y
    )
    y.sum().backward()
    with suppress(ValueError):
        settle(driver.device)


def check_a_positive_log_gate_is_named(case, dtype, driver):
    arguments = arguments_of(case, driver, dtype)
    arguments["g"].view(-1)[-1] = 0.5
    message = "g must be at most 0 when gate is 'log', got 0.5"
    assert_found(message, driver, lambda: case.family.run(**arguments))


def check_shared_and_full_slots_are_named(driver):
    def tensor(*values):
        return torch.tensor(values, device=driver.device)

    q, cache = torch.ones(2, 1, 1, 8).to(driver.device), torch.zeros(2, 16, 1, 8).to(driver.device)

    def append(lengths, table=None):
        caches = cache.clone(), cache.clone()
        pk.attention_decode(q, *caches, lengths, k=q, v=q, block_table=table)
        return caches[0]

    append(tensor(5, 6), tensor([1], [1]))
    settle(driver.device)
    assert_found("share a slot", driver, lambda: append(tensor(5, 5), tensor([1], [1])))
    kept = assert_found("cache_seqlens must .* got 16", driver, lambda: append(tensor(16, 3)))
    assert not kept[0].any() and kept[1, 3].all()

    state = torch.zeros(3, 1, 8, 8).to(driver.device)
    assert_found(
        "kda_decode: state_indices must be distinct",
        driver,
        lambda: pk.kda_decode(q, q, q, -q, q[..., 0], state, state_indices=tensor(1, 1)),
    )
    rows = {"state_indices": tensor(0, 1), "draft_indices": tensor([2], [0])}
    assert_found(
        "kda_decode: draft_indices must be distinct",
        driver,
        lambda: pk.kda_decode(q, q, q, -q, q[..., 0], state, **rows),
    )


GATED = [
    Case(kda.KDA, "few steps", kda.inputs(2, 5)),
    Case(kda.KDA, "chunks", kda.inputs(1, 100, heads=(1, 1), sizes=(64, 64))),
    Case(kda.KDA, "chunks with one gate", kda.inputs(1, 100, heads=(1, 1), per_head=True)),
    Case(
        kda.KDA, "one gate a head", kda.inputs(1, 100, heads=(1, 1), sizes=(20, 9), per_head=True)
    ),
]
