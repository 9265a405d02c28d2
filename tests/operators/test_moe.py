import pytest
import torch

import polykern as pk
from polykern.compat.paddle import moe_combine, moe_gate_dispatch

GATES = [[0.3, 0.6, 0.1], [0.7, 0.2, 0.1], [0.5, 0.1, 0.4]]


def routed(device, tokens=300, experts=8, width=64, dtype=torch.float32):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    return x, torch.randn(tokens, experts, device=device, requires_grad=True)


def test_offsets_feed_a_grouped_gemm(device):
    x, gates = routed(device, dtype=torch.bfloat16)
    matrices = torch.randn(8, 64, 32, device=device, dtype=x.dtype, requires_grad=True)
    y, weights, rows, offsets, experts = pk.moe_dispatch(x, gates.softmax(1), 2)
    got = pk.moe_combine(torch._grouped_mm(y, matrices, offsets[1:]), weights, rows)

    chosen = gates.softmax(1).gather(1, experts.long())
    expected = torch.einsum("sk,sd,skdn->sn", chosen, x.float(), matrices.float()[experts.long()])
    grad = torch.randn_like(got)
    results = [
        [out, *torch.autograd.grad(out, (x, gates, matrices), grad)]
        for out in (got, expected.to(x.dtype))
    ]
    for a, b in zip(*results, strict=True):
        assert (a - b).float().norm() < 1e-2 * b.float().norm()


@pytest.mark.parametrize("capacity", [None, 50])
def test_permute_places_given_choices_as_dispatch_does(device, capacity):
    x, gates = routed(device)
    y, _, rows, offsets, experts = pk.moe_dispatch(x, gates, 3, capacity=capacity)
    torch.testing.assert_close(
        tuple(pk.moe_permute(x, experts, 8, capacity=capacity)), (y, rows, offsets), rtol=0, atol=0
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_gates_bias_and_weights(device, half):
    x, gates = routed(device)
    gates, bias = gates.to(half), torch.randn(8, device=device).to(half)
    results = []
    for dtype in (half, torch.float32):
        y, weights, rows, _, experts = pk.moe_dispatch(x, gates.to(dtype), 3, bias=bias.to(dtype))
        assert weights.dtype == dtype
        out = pk.moe_combine(y, weights, rows)
        results.append([experts, out, *torch.autograd.grad(out.square().sum(), (x, gates))])
    torch.testing.assert_close(*results)


def test_autocast_casts_tokens_and_leaves_gates_alone(device):
    x, gates = routed(device)
    with torch.autocast(device, torch.bfloat16):
        y, weights, rows, _, experts = pk.moe_dispatch(x, gates, 2)
        out = pk.moe_combine(y.float(), weights, rows)
    assert (y.dtype, weights.dtype, out.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    assert torch.equal(experts.long(), gates.topk(2).indices)


@pytest.mark.parametrize(
    ("use_pad", "tokens", "weights", "scatter_index"),
    [
        (True, [2, 3, 1, 2, 3, 0], [[0.6, 0], [0.7, 0.2], [0.5, 0.4]], [[2, 0, 1], [0, 3, 4]]),
        (False, [1, 2, 0, 1, 2, 3], [[0.6, 0.3], [0.7, 0.2], [0, 0.4]], [[3, 1, 0], [0, 4, 5]]),
    ],
)
def test_the_paddle_drop_in_on_a_worked_example(device, use_pad, tokens, weights, scatter_index):
    x, gates = torch.tensor([[1.0], [2], [3]], device=device), torch.tensor(GATES, device=device)
    expected = [
        torch.tensor(tokens, dtype=torch.float32)[:, None],
        torch.tensor(weights),
        torch.tensor(scatter_index, dtype=torch.int32),
        torch.tensor([3, 5, 6]),
        torch.tensor([[1, 0], [0, 1], [0, 2]], dtype=torch.int32),
    ]
    got = moe_gate_dispatch(x, gates, None, 2, 2, use_pad)
    torch.testing.assert_close([t.cpu() for t in got], expected, rtol=0, atol=0)


@pytest.mark.parametrize("use_pad", [True, False])
def test_the_paddle_drop_ins_leak_no_nan_through_dropped_choices(device, use_pad):
    x, gates = routed(device)
    y, weights, index, _, _ = moe_gate_dispatch(x, gates.softmax(1), None, 2, 60, use_pad)
    kept = weights > 0
    assert not kept.all()
    poison = torch.zeros_like(y)
    poison[0] = torch.nan
    out = moe_combine(y + poison, weights, index.T)
    clean = ~((index.T == 0) & kept).any(1)
    assert clean.sum() == len(x) - 1
    torch.testing.assert_close(out[clean], (x * weights.sum(1, keepdim=True))[clean])
    for grad in torch.autograd.grad(out, (x, gates), torch.ones_like(out)):
        assert grad[clean].isfinite().all()
