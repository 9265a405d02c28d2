"""Norms, gated MLPs and rotations are swapped only where they compute what ours do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

from helpers.small_models import assert_same_step, batch, error, small_model
from polykern.models import accelerate


def rms(x, eps=1e-3):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gain, self.tiny, self.formula = nn.Parameter(torch.randn(16)), 1e-3, formula

    def forward(self, states):
        return self.formula(self, states)


class Mlp(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        self.formula = formula

    def forward(self, states):
        return self.w2(self.formula(self.w1(states), self.w3(states)))


def assert_same(layer, swapped, dtype=torch.float32):
    ours = copy.deepcopy(layer)
    report = accelerate(ours)
    assert list(report.swapped if swapped else report.skipped) == [""]
    assert not (report.skipped if swapped else report.swapped)
    x = (5 * torch.randn(3, 7, 16)).to(dtype).requires_grad_()
    results = []
    for module in (ours, layer):
        y = module(x)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])])
    for got, expected in zip(*results, strict=True):
        assert got.dtype == expected.dtype
        assert error(got, expected) < (1e-4 if dtype == torch.float32 else 5e-2)
    return ours


NORMS = {
    "plain": (lambda m, x: m.gain * rms(x, m.tiny), True),
    "offset": (lambda m, x: ((1 + m.gain) * rms(x.float(), m.tiny)).to(x.dtype), True),
    "centred": (lambda m, x: m.gain * rms(x - x.mean(-1, True), m.tiny), True),
    "eps outside": (lambda m, x: m.gain * x / (x.square().mean(-1, True).sqrt() + m.tiny), False),
    "in groups": (lambda m, x: m.gain * rms(x.unflatten(-1, (2, 8))).flatten(-2), False),
    "clamped": (lambda m, x: m.gain * rms(x.clamp(-100, 100)), False),
    "detached": (lambda m, x: m.gain * x * (rms(x) / x).detach(), False),
    "other in training": (lambda m, x: m.gain * rms(x) * (1 + m.training), False),
}
MLPS = {
    "silu": (lambda a, b: functional.silu(a) * b, True),
    "gelu, the other way round": (lambda a, b: functional.gelu(b) * a, True),
    "gelu_tanh": (lambda a, b: functional.gelu(a, approximate="tanh") * b, True),
    "clamped": (lambda a, b: functional.silu(a) * b.clamp(-50, 50), False),
    "squared": (lambda a, b: a.relu().square() * b, False),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms(name, dtype):
    torch.manual_seed(0)
    assert_same(Norm(NORMS[name][0]), NORMS[name][1], dtype)


@pytest.mark.parametrize("name", MLPS)
def test_gated_mlps(name):
    assert_same(Mlp(MLPS[name][0]), MLPS[name][1])


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(16), nn.RMSNorm(16, 1e-4), nn.RMSNorm(16), nn.LayerNorm(16, bias=False)],
    ids=str,
)
def test_torchs_norms_can_still_be_scripted_and_traced(layer):
    ours, x = assert_same(layer, True), 1e-3 * torch.randn(3, 16)
    for other in (torch.jit.script(ours), torch.fx.symbolic_trace(nn.Sequential(ours))):
        assert error(other(x), layer(x)) < 1e-5
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float64, 1e-9), (torch.bfloat16, 1e-2)):
        assert error(*(module.to(dtype)(x.to(dtype)) for module in (ours, layer))) < tolerance


def test_an_argument_keeps_its_name_and_eps_may_change():
    layer, x = Norm(NORMS["plain"][0]), torch.randn(2, 16)
    accelerate(layer)
    layer.tiny = 0.5
    assert error(layer(states=x), layer.gain * rms(x, 0.5)) < 1e-5


def test_probes_leave_the_random_state_alone():
    model, before = small_model("kimi_linear"), torch.get_rng_state()
    accelerate(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_gated_mlp_keeps_no_activation():
    def kept(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            layer(torch.randn(100, 16, requires_grad=True))
        return sizes.count(100 * 24)

    layer = Mlp(MLPS["silu"][0])
    assert kept(layer) == 4
    accelerate(layer)
    assert kept(layer) == 2


def test_a_rotation_the_other_way_is_left(monkeypatch, calls):
    def backwards(q, k, cos, sin):
        return own(q, k, cos, -sin)

    own, backwards.__module__ = modeling_llama.apply_rotary_pos_emb, modeling_llama.__name__
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", backwards)
    report = assert_same_step(small_model("llama"), batch())
    assert set(report.skipped.values()) == {"rope: it is not a rotation that we know"}
    assert "rope" not in calls
