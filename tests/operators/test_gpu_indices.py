"""On a GPU nobody reads indices on the host, so bad ones must do no harm."""

import pytest
import torch

import polykern as pk
from helpers.common import arguments_of, case_named
from helpers.guarded import GuardedDriver

INDEXED = [
    ("wkv-packed", "cu_seqlens"),
    ("wkv-padded", "valid"),
    ("rope-positions, halves", "positions"),
    ("moe_permute-dropless", "experts"),
    ("moe_permute-capacity", "experts"),
    ("moe_combine-weighted", "rows"),
    ("kda-packed", "cu_seqlens"),
    ("kda-packed spans", "cu_seqlens"),
    ("kda-padded spans", "valid"),
    ("kda_decode-packed", "cu_seqlens"),
    ("kda_decode-pool", "state_indices"),
    ("kda_decode-prefill", "state_indices"),
    ("attention-long and packed", "cu_seqlens_q"),
    ("attention-long, packed and in order", "cu_seqlens_q"),
    ("attention-long, packed and in order", "cu_seqlens_k"),
    ("attention-long and padded", "valid"),
    ("attention_decode-long", "cache_seqlens"),
    ("attention_decode-long and paged", "cache_seqlens"),
    ("attention_decode-chunk of a prompt", "cache_seqlens"),
    ("attention_decode-long and paged", "block_table"),
    ("attention_decode-chunk of a paged prompt", "block_table"),
]


@pytest.mark.parametrize(("name", "argument"), INDEXED)
@pytest.mark.parametrize("limit", [2000, 2**31, 2**62])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bad_indices_stay_inside_the_tensors(name, argument, limit, dtype, gpu, memory):
    torch.manual_seed(limit % 1000)
    case = case_named(name)
    arguments = arguments_of(case, GuardedDriver(gpu, memory), dtype, needs_grad=True)
    arguments[argument] = torch.randint(-limit // 4, limit, arguments[argument].shape, device=gpu)
    outputs = [x for x in case.family.run(**arguments).values() if x.requires_grad]
    torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
    torch.cuda.synchronize()
    memory.assert_intact()


@pytest.mark.parametrize(("name", "argument"), INDEXED)
def test_polykern_check_makes_bad_indices_raise(name, argument, gpu, memory, monkeypatch):
    monkeypatch.setenv("POLYKERN_CHECK", "1")
    case = case_named(name)
    arguments = arguments_of(case, GuardedDriver(gpu, memory))
    case.family.run(**arguments)
    arguments[argument].view(-1)[0 if argument == "block_table" else -1] = 10**6
    with pytest.raises(ValueError, match=f"{argument} must .* got .*1000000"):
        case.family.run(**arguments)


def test_a_position_outside_the_table_gives_nan_in_that_token_only(gpu):
    q, table = torch.randn(1, 3, 2, 8, device=gpu), torch.randn(5, 8, device=gpu)
    y = pk.rope(q, cos=table, sin=table, positions=torch.tensor([0, 5, 4], device=gpu))
    assert y.isnan().flatten(2).all(2).tolist() == [[False, True, False]]
    assert y[:, ::2].isfinite().all()


def test_mixed_devices_and_float64_are_refused(gpu):
    q = torch.randn(1, 3, 2, 8, device=gpu)
    with pytest.raises(ValueError, match=r"rope: positions must be on cuda:0 .* got cpu"):
        pk.rope(q, positions=torch.arange(3))
    with pytest.raises(TypeError, match=r"rope: q must be float32, .* got float64"):
        pk.rope(q.double())
