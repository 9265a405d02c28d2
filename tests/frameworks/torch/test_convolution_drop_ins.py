"""The drop-ins for causal-conv1d, and fla's convolution and gated norm, against plain torch."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from polykern.compat import fla
from polykern.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def rand(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device).requires_grad_()


def convolved(before, x, weight, bias):
    """Takes `[B,C,T]`, and also returns all the inputs."""
    joined = torch.cat([before, x], 2)
    y = functional.conv1d(joined, weight[:, None], bias, groups=len(weight))
    return functional.silu(y[..., -x.shape[2] :]), joined


def assert_same(got, expected, inputs):
    assert_close(list(got), list(expected), **CLOSE)
    grads = [torch.autograd.grad(sum(x.sin().sum() for x in y), inputs) for y in (got, expected)]
    assert_close(*grads, **CLOSE)


@pytest.mark.parametrize("length", [2, 70])
def test_states_pass_in_and_out(length, rand):
    inputs = state, x, weight, bias = rand(2, 6, 3), rand(2, 6, length), rand(6, 4), rand(6)
    y, joined = convolved(*inputs)
    out = torch.empty_like(state)
    got = causal_conv1d_fn(x, weight, bias, None, state, True, out, "swish")
    assert got[1] is out
    assert_same(got, (y, joined[..., -3:]), inputs)


def test_seq_idx_separates_sequences_and_marks_padding(rand):
    inputs = x, weight, bias = rand(2, 6, 7), rand(6, 3), rand(6)
    numbers = torch.tensor([[0, 0, 1, 1, 1, 2, 2], [2, 2, 2, 2, 2, -1, -1]], device=x.device).int()
    rows = [
        torch.cat(
            [
                convolved(x.new_zeros(1, 6, 2), part, weight, bias)[0]
                for part in row.split(sizes, 2)
            ],
            2,
        )
        for row, sizes in zip(x.split(1), ([2, 3, 2], [5, 2]), strict=True)
    ]
    got = causal_conv1d_fn(x, weight, bias, numbers, activation="silu")
    assert_same([got], [torch.cat(rows) * (numbers >= 0)[:, None]], inputs)


@pytest.mark.parametrize("kept", [3, 4, 12])
@pytest.mark.parametrize("steps", [(), (5,)])
def test_update_shifts_states_of_any_length(kept, steps, rand):
    pool, x, weight, bias = rand(4, 6, kept).detach(), rand(2, 6, *steps), rand(6, 4), rand(6)
    rows, expected = torch.tensor([3, 1], device=x.device), pool.clone()
    y, joined = convolved(pool[rows], x.view(2, 6, -1), weight, bias)
    expected[rows] = joined[..., -kept:]
    got = causal_conv1d_update(x, pool, weight, bias, "silu", conv_state_indices=rows.int())
    assert_close([got, pool], [y.reshape(x.shape), expected], **CLOSE)


@pytest.mark.parametrize("packed", [False, True])
def test_flas_convolution(packed, rand):
    lengths = [2, 9] if packed else [3, 3]
    x = rand(1, 11, 6) if packed else rand(2, 3, 6)
    inputs = x, weight, bias, residual, state = (
        x,
        rand(6, 4),
        rand(6),
        rand(*x.shape),
        rand(2, 6, 4),
    )
    parts = zip(state.split(1), x.flatten(0, 1).T[None].split(lengths, 2), strict=True)
    ys, joined = zip(*(convolved(*part, weight, bias) for part in parts), strict=True)
    expected = (
        torch.cat(ys, 2).mT.reshape(x.shape) + residual,
        torch.cat([t[..., -4:] for t in joined]),
    )
    offsets = torch.tensor([0, 2, 11], device=x.device) if packed else None
    assert_same(fla.causal_conv1d(*inputs, True, "silu", cu_seqlens=offsets), expected, inputs)


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_flas_gated_norm(activation, has_bias, rand):
    inputs = x, g, weight, residual = rand(3, 2, 16), rand(3, 32), rand(16), rand(3, 2, 16)
    bias = rand(16) if has_bias else None
    gate = (functional.silu(g) if activation == "swish" else g.sigmoid()).view(x.shape)
    y = (functional.rms_norm(x + residual, [16], weight, 1e-6) + (bias if has_bias else 0)) * gate
    assert_same(
        fla.rms_norm_gated(x, g, weight, bias, activation, residual, True),
        (y, x + residual),
        inputs,
    )
