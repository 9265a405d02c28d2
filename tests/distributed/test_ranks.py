"""Runs ranks.py under torchrun: with NCCL if each rank has a GPU, and otherwise with gloo."""

from pathlib import Path

import pytest
import torch

import polykern.distributed
from helpers.common import run_ranks


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_shards_give_what_one_process_does(ranks, device):
    printed = run_ranks(ranks, Path(__file__).with_name("ranks.py"), device)
    assert printed.count("all checks pass") == ranks


def test_the_example():
    printed = run_ranks(2, Path(__file__).parents[2] / "examples" / "many_ranks.py")
    assert printed.count(" gives ") == 2 * 5


def test_a_missing_process_group_is_named():
    x = torch.ones(1, 4, 2, 8)
    with pytest.raises(
        RuntimeError, match=r"attention: call torch\.distributed\.init_process_group"
    ):
        polykern.distributed.attention(x, x, x)
    with pytest.raises(TypeError, match=r"attention: k must be a torch tensor, got numpy\.ndarray"):
        polykern.distributed.attention(x, x.numpy(), x)
