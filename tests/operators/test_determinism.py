"""Gradients repeat. Attention's do when the framework's setting or flash-attn's variable asks."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import polykern as pk
from polykern.compat.flash_attn import flash_attn_func
from polykern.ops.attention import BACKWARD


@pytest.fixture(params=["torch", "variable"])
def ask(request, monkeypatch):
    if request.param == "torch":
        yield lambda: torch.use_deterministic_algorithms(True)
    else:
        yield lambda: monkeypatch.setenv("FLASH_ATTENTION_DETERMINISTIC", "1")
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("how", ["eager", "compiled", "in a mode"])
def test_the_setting_reaches_the_kernel(how, ask, cpu, monkeypatch):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    seen, values, place = [], BACKWARD.core_values, BACKWARD.core.fields.index("deterministic")
    monkeypatch.setattr(
        BACKWARD, "core_values", lambda x: seen.append(values(x)[place]) or values(x)
    )
    q = torch.randn(1, 9, 2, 8, requires_grad=True)
    attend = pk.attention
    if how == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for change in (lambda: None, ask):
        change()
        with Passing() if how == "in a mode" else nullcontext():
            attend(q, q, q).sum().backward()
    torch.compiler.reset()
    assert seen == [False, True]


@pytest.mark.parametrize("size", [64, 256])
def test_gradients_then_have_the_same_bits(size, ask, gpu):
    ask()
    q, k, v = torch.randn(3, 2, 2000, 8, size, device=gpu).bfloat16().requires_grad_()
    first, *others = (torch.autograd.grad(flash_attn_func(q, k, v), q, v)[0] for _ in range(10))
    assert all(torch.equal(grad, first) for grad in others)


def test_parameters_gradients_always_have_the_same_bits(device):
    x = torch.randn(8, 700, 256, device=device).bfloat16()
    weight = torch.randn(256, 256, device=device).requires_grad_()
    labels = torch.randint(256, x.shape[:2], device=device)

    def grad():
        y = pk.layer_norm(pk.rms_norm(x, weight[0], gate=x), weight[1], weight[2])
        y = pk.causal_conv1d(y, weight[3:7].T, weight[7], activation="silu").y
        y = pk.rope(y.unflatten(2, (4, 64)), norm_weights=[weight[8, :64]]).flatten(2)
        loss = pk.linear_cross_entropy(y, weight.bfloat16(), labels, weight[9])
        return torch.autograd.grad(loss, weight)[0]

    first = grad()
    assert all(torch.equal(grad(), first) for _ in range(10))
