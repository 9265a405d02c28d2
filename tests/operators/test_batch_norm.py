import pytest
import torch
from torch.nn import functional

import polykern as pk
import polykern.torch
from polykern.compat import paddle as drop_ins


def parameters(channels, device, dtype=torch.float32):
    """Running mean and variance, weight and bias."""
    torch.manual_seed(channels)
    values = (torch.rand(4, channels, device=device) + 0.5).to(dtype)
    return [row.clone().requires_grad_(i > 1) for i, row in enumerate(values)]


@pytest.mark.parametrize("shape", [(9, 6), (4, 6, 11), (4, 6, 5, 7), (2, 6, 3, 4, 5)])
def test_follows_torch_over_training_steps_and_then_in_evaluation(device, shape):
    ours, theirs = parameters(6, device), parameters(6, device)
    for step in range(6):
        x = (torch.randn(shape, device=device) * (step + 1) + step).requires_grad_()
        grad, results = torch.randn_like(x), []
        for function, state in ((pk.batch_norm, ours), (functional.batch_norm, theirs)):
            y = function(x, *state, training=step < 5, momentum=0.2)
            grads = torch.autograd.grad(y, (x, *state[2:]), grad)
            with torch.no_grad():
                for parameter, change in zip(state[2:], grads[1:], strict=True):
                    parameter -= 0.01 * change
            results.append([y, *grads, *state])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_results_keep_the_memory_layout(device, training):
    x = torch.randn(3, 5, 7, 16, device=device).permute(0, 3, 1, 2).requires_grad_()
    state = parameters(16, device)
    y = pk.batch_norm(x, *state, training=training)
    (grad,) = torch.autograd.grad(y, x, torch.randn(x.shape, device=device))
    assert y.stride() == grad.stride() == x.stride()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_parameters_and_statistics(device, half):
    x = torch.randn(4, 6, 50, device=device).to(half)
    halves = parameters(6, device, half)
    results = []
    for state in (halves, [t.detach().float().requires_grad_(t.requires_grad) for t in halves]):
        y = pk.batch_norm(x, *state, training=True)
        grads = torch.autograd.grad(y, state[2:], x)
        assert all(grad.dtype == state[0].dtype for grad in grads)
        results.append([t.to(half) for t in (y, *grads, *state[:2])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_policy_decides_under_autocast(device, policy):
    x, state = torch.randn(4, 6, 5, device=device), parameters(6, device)

    def dtype(x, half):
        with torch.autocast(device, half):
            return pk.batch_norm(x, *state, training=True).dtype

    assert (dtype(x, torch.float16), dtype(x.half(), torch.float16)) == (x.dtype, torch.float16)
    policy["batch_norm", "bfloat16"] = "float32"
    policy["batch_norm", "float16"] = "autocast"
    assert (dtype(x.bfloat16(), torch.bfloat16), dtype(x, torch.float16)) == (
        x.dtype,
        torch.float16,
    )


def test_shards_that_merge_their_statistics_equal_one_call(device):
    ops, x = torch.ops.polykern, torch.randn(7, 6, 10, device=device, requires_grad=True)
    grad, state, shard_state = torch.randn_like(x), parameters(6, device), parameters(6, device)
    y = pk.batch_norm(x, *state, training=True)
    expected = [y, *torch.autograd.grad(y, (x, *state[2:]), grad), *state[:2]]

    with torch.no_grad():
        shards = list(zip(x.split([2, 0, 5]), grad.split([2, 0, 5]), strict=True))
        counts, means, variances = torch.stack([ops._batch_norm_moments(x) for x, _ in shards], 1)
        share = counts / counts.sum(0)
        mean = (share * means).sum(0)
        moments = torch.stack(
            [counts.sum(0), mean, (share * (variances + (means - mean) ** 2)).sum(0)]
        )
        running, affine = shard_state[:2], shard_state[2:]
        ys = [
            ops._batch_norm_normalise(x, moments, *(running if i == 0 else [None] * 2), *affine)[0]
            for i, (x, _) in enumerate(shards)
        ]
        parts = [ops._batch_norm_grad_sums(x, *affine, moments, grad) for x, grad in shards]
        sums, *parameter_grads = map(sum, zip(*parts, strict=True))
        grads = [ops._batch_norm_grad_x(x, *affine, moments, grad, sums) for x, grad in shards]
    torch.testing.assert_close(
        [torch.cat(ys), torch.cat(grads), *parameter_grads, *running], expected
    )


@pytest.mark.parametrize("size", [16, 3, 49])
def test_an_infinity_stays_in_its_channel(device, size):
    x = torch.randn(45, size, size, device=device)
    for axis in (1, 2):
        spoilt = x.clone()
        spoilt[0, 0, 0] = torch.inf
        got, expected = (
            pk.batch_norm(t, None, None, training=True, channel_axis=axis) for t in (spoilt, x)
        )
        assert torch.equal(got.narrow(axis, 1, size - 1), expected.narrow(axis, 1, size - 1))
        assert got.select(axis, 0).isnan().all()


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_the_miopen_flag_hands_the_drop_in_to_the_framework(device, monkeypatch, data_format):
    x, results = torch.randn(4, 6, 5, 6, device=device), []
    for flag in ("0", "1"):
        monkeypatch.setenv("FLAGS_batch_norm_use_miopen", flag)
        state = parameters(6, device)
        y = drop_ins.batch_norm(x, *state, training=True, data_format=data_format)
        results.append([y, state[0]])
        assert ("Polykern" in y.grad_fn.name()) == (flag == "0")
    torch.testing.assert_close(*results)
