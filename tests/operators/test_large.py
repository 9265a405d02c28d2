"""Offsets past 2^31. The last rows must equal a run of them alone."""

import pytest
import torch

import polykern as pk


def far_apart(rows, device):
    """The same rows at a stride of 2^30 elements. The gaps are never touched, so cost no RAM."""
    storage = torch.empty(2 * 2**30 + rows[0].numel(), dtype=rows.dtype, device=device)
    return storage.as_strided(rows.shape, (2**30, *rows.stride()[1:])).copy_(rows)


def test_three_rows_at_a_stride_of_2_to_the_30(device):
    x = torch.randn(3, 70, 2, 16, dtype=torch.bfloat16, device=device)
    spread = far_apart(x, device)
    decay, first = torch.randn(2, 32, device=device)
    for axes in ((0, 1), (1, 0)):
        k, far_k = (t.flatten(2).permute(*axes, 2).detach().requires_grad_() for t in (x, spread))
        y, far_y = (pk.wkv(decay, first, t, t).y for t in (k, far_k))
        assert torch.equal(far_y, y)
        assert torch.equal(
            *(torch.autograd.grad(a, b, b.detach())[0] for a, b in ((y, k), (far_y, far_k)))
        )
    assert torch.equal(pk.rope(spread, inplace=True), pk.rope(x))


@pytest.mark.large
def test_rope_on_more_than_2_to_the_31_elements(gpu):
    x = torch.randn(262_208, 64, 128, dtype=torch.bfloat16, device=gpu)
    positions = torch.arange(len(x), device=gpu)
    assert torch.equal(pk.rope(x)[-70:], pk.rope(x[-70:], positions=positions[-70:]))


@pytest.mark.large
@pytest.mark.parametrize("packed", [False, True])
def test_wkv_on_more_than_2_to_the_31_elements(gpu, packed):
    rows, length, channels = 257, 1024, 8192
    decay, first = torch.randn(2, channels, device=gpu)
    k = torch.randn(rows, length, channels, dtype=torch.bfloat16, device=gpu)

    def last_row(k):
        k = k.detach().requires_grad_()
        offsets = torch.arange(len(k) + 1, device=gpu) * length if packed else None
        tokens = k.view(-1, channels) if packed else k
        y, state = pk.wkv(decay, first, tokens, tokens, cu_seqlens=offsets)
        (grad,) = torch.autograd.grad(y, k, tokens.detach())
        return y.view_as(k)[-1].clone(), state[-1].clone(), grad[-1].clone()

    torch.testing.assert_close(last_row(k), last_row(k[-1:]), rtol=0, atol=0)
