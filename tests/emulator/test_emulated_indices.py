"""Bad indices. The emulator fails a kernel that would spin, which on a GPU would hang it."""

from contextlib import suppress

import pytest
import torch

import polykern as pk
from helpers import bad_indices

# The others are too long for the emulator.
INDEXED = [(name, argument) for name, argument in bad_indices.INDEXED if "long" not in name] + [
    ("attention-packed", "cu_seqlens_q"),
    ("attention-packed", "cu_seqlens_k"),
    ("attention-padded", "valid"),
    ("attention_decode-paged", "block_table"),
]


@pytest.mark.parametrize(("name", "argument"), INDEXED)
def test_bad_indices_are_named_and_do_no_harm(name, argument, driver):
    bad_indices.check_one_bad_index_is_named(name, argument, "bfloat16", driver)
    bad_indices.check_random_indices_do_no_harm(name, argument, 2000, "bfloat16", driver)


@pytest.mark.parametrize("case", bad_indices.GATED, ids=str)
def test_a_positive_log_gate_is_named(case, driver):
    bad_indices.check_a_positive_log_gate_is_named(case, "bfloat16", driver)


def test_shared_and_full_slots_are_named(driver):
    bad_indices.check_shared_and_full_slots_are_named(driver)


def test_offsets_that_fall_end_the_scan(driver):
    bad_indices.check_offsets_that_fall_end_the_scan(driver)


@pytest.mark.parametrize("seed", range(20))
def test_no_shuffle_of_offsets_makes_the_scan_spin(seed, driver):
    torch.manual_seed(seed)
    decay, k = torch.randn(32).requires_grad_(), torch.randn(2500, 32)
    offsets = torch.cat([torch.tensor([1]), torch.randint(2500, (7,))])
    y = bad_indices.assert_found(
        "wkv: cu_seqlens", driver, lambda: pk.wkv(decay, decay, k, k, cu_seqlens=offsets).y
    )
    y.sum().backward()
    with suppress(ValueError):
        pk.raise_gpu_errors()
