import pytest
import torch

import polykern as pk
from polykern.compat.paddle import fused_rotary_position_embedding
from polykern.compat.rwkv import RUN_CUDA, wkv_cuda

B, T, C = 3, 200, 33


@pytest.fixture
def rwkv(device):
    torch.manual_seed(0)
    shapes = [(C,), (C,), (B, T, C), (B, T, C)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def test_run_cuda(rwkv):
    assert torch.equal(RUN_CUDA(B, T, C, *rwkv), pk.wkv(*rwkv).y)
    with pytest.raises(ValueError, match=r"k must have shape \[B,T,C\] = \[3, 200, 32\]"):
        RUN_CUDA(B, T, 32, *rwkv)


@pytest.mark.parametrize("passes_y", [False, True], ids=["v4", "v4neo"])
def test_the_extension_fills_its_callers_buffers(rwkv, passes_y):
    expected_y = pk.wkv(*rwkv).y
    grad_y = torch.randn_like(expected_y)
    by_row = [
        torch.autograd.grad(expected_y[b], rwkv, grad_y[b], retain_graph=True) for b in range(B)
    ]
    expected = [torch.stack(grads) for grads in zip(*by_row, strict=True)]

    decay, u, k, v = rwkv
    y, gk, gv = (torch.full_like(k, torch.nan) for _ in range(3))
    gw, gu = (torch.ones(B, C, device=k.device) for _ in range(2))
    with torch.no_grad():
        wkv_cuda.forward(B, T, C, -decay.exp(), u, k, v, y)
        wkv_cuda.backward(B, T, C, -decay.exp(), u, k, v, *[y] * passes_y, grad_y, gw, gu, gk, gv)
    before = 0 if passes_y else 1
    torch.testing.assert_close(
        (y, gw - before, gu - before, gk, gv),
        (expected_y, expected[0], expected[1], expected[2].sum(0), expected[3].sum(0)),
        rtol=1e-4,
        atol=1e-5,
    )


def plain_rotation(x, cos, sin, neighbours):
    """`cos` and `sin` broadcast against the rotated channels of x."""
    x, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    if neighbours:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    return torch.cat([x * cos + partner * sin, rest], -1)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("table_shape", [(9, 16), (1, 9, 1, 16), (9, 8)])
def test_fused_rope(device, neox, time_major, with_ids, table_shape):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, 7, heads, 16, device=device, requires_grad=True) for heads in (4, 2, 2)
    ]
    sin, cos = torch.randn(2, *table_shape, device=device)
    ids = torch.randint(9, (2, 7), device=device) if with_ids else None
    rows = torch.arange(7, device=device)[None] if ids is None else ids
    tables = [table.view(9, -1)[rows][:, :, None] for table in (cos, sin)]
    expected = [plain_rotation(x, *tables, neox) for x in inputs]

    def arrange(x):
        return x.transpose(0, 1) if time_major else x

    results = fused_rotary_position_embedding(
        *map(arrange, inputs), sin, cos, ids, neox, time_major
    )
    assert all(x.is_contiguous() for x in results)
    got, grads = [arrange(x) for x in results], [torch.randn_like(x) for x in inputs]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grads) for y in (got, expected)))


def test_fused_rope_generates_angles_and_skips_absent_tensors(device):
    q, v = torch.randn(2, 2, 7, 2, 16, device=device)
    rates = 500.0 ** (-2 * (torch.arange(16, device=device) // 2) / 16)
    angles = (torch.arange(7, device=device)[:, None] * rates)[:, None]
    got = fused_rotary_position_embedding(q, v=v, sin=torch.ones(7, 16), rotary_emb_base=500.0)
    expected = [plain_rotation(x, angles.cos(), angles.sin(), True) for x in (q, v)]
    assert got[1] is None
    torch.testing.assert_close([got[0], got[2]], expected)


def test_fused_rope_refuses_what_paddle_does():
    q, table = torch.ones(2, 7, 2, 16), torch.ones(7, 16)
    with pytest.raises(ValueError, match="position_ids must be None without sin and cos"):
        fused_rotary_position_embedding(q, position_ids=torch.zeros(2, 7).long())
    with pytest.raises(ValueError, match="use_neox_rotary_style must be True without sin"):
        fused_rotary_position_embedding(q, use_neox_rotary_style=False)
    with pytest.raises(ValueError, match=r"sin must have shape \[L,R\] or \[1,L,1,R\]"):
        fused_rotary_position_embedding(q, sin=table[None], cos=table)
    with pytest.raises(ValueError, match="positions must lie within the 7 rows"):
        fused_rotary_position_embedding(q, sin=table, cos=table, position_ids=torch.full((2, 7), 7))
