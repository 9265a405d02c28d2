"""Stacked experts and their routers, against transformers' own."""

import copy
import pickle
from importlib import import_module

import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig

import polykern as pk
from helpers.small_models import ALL_ARCHITECTURES, assert_same_step, batch, error, small_model
from polykern.models import accelerate

SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_experts_per_tok": 3}


def layer_of(name, class_name, device="cpu", **options):
    config = AutoConfig.for_model(name, **SIZES | options)
    config._experts_implementation_internal = "eager"
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    layer = getattr(module, class_name)(config)
    torch.manual_seed(0)
    for tensor in (*layer.parameters(), *layer.buffers()):
        nn.init.normal_(tensor, std=0.3)
    return layer.to(device)


GROUPS = {"n_routed_experts": 24, "n_group": 6, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK = {"groups": 6, "top_groups": 2, "scale": 2.5}


ROUTERS = [
    ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, {}),
    ("mixtral", "MixtralTopKRouter", {}, {"normalize": True}),
    ("gpt_oss", "GptOssTopKRouter", {}, {"normalize": True}),
    (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        GROUPS,
        DEEPSEEK | {"scoring": "sigmoid", "normalize": True},
    ),
    (
        "deepseek_v2",
        "DeepseekV2TopkRouter",
        GROUPS | {"topk_method": "group_limited_greedy"},
        DEEPSEEK | {"group_k": 1},
    ),
]


@pytest.mark.parametrize(("name", "class_name", "settings", "options"), ROUTERS)
def test_moe_route_is_each_models_router(name, class_name, settings, options, device):
    router = layer_of(name, class_name, device, **settings)
    logits, *theirs = router(torch.randn(50, 32, device=device))
    ours = pk.moe_route(logits, 3, bias=getattr(router, "e_score_correction_bias", None), **options)
    grad, results = torch.randn_like(logits), []
    for weights, experts in (ours, theirs):
        dense = torch.zeros_like(logits).scatter(1, experts.long(), weights)
        results.append((dense, *torch.autograd.grad(dense, logits, grad)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def block_of(router):
    experts = layer_of("mixtral", "MixtralExperts")
    return nn.ModuleDict({"gate": router, "experts": experts})


def dense_routing(router, x):
    logits, weights, experts = router(x)
    dense = torch.zeros_like(logits).scatter(1, experts, weights.to(logits.dtype))
    return dense, *torch.autograd.grad(dense, router.weight, logits.detach().sin())


@pytest.mark.parametrize(("name", "class_name", "settings", "options"), ROUTERS)
def test_accelerate_finds_each_routers_options(name, class_name, settings, options, calls, device):
    router, x = layer_of(name, class_name, device, **settings), torch.randn(50, 32, device=device)
    expected, low = dense_routing(router, x), copy.deepcopy(router).bfloat16()(x.bfloat16())
    assert accelerate(block_of(router)).swapped["gate"] == "moe_route"
    router = pickle.loads(pickle.dumps(router))
    torch.testing.assert_close(dense_routing(router, x), expected, rtol=1e-4, atol=1e-4)
    assert calls["moe_route"][0].items() >= options.items()
    assert [y.dtype for y in router.bfloat16()(x.bfloat16())] == [y.dtype for y in low]


@pytest.mark.parametrize("learns", [True, False])
def test_a_float32_router_keeps_no_float32_copy_of_its_input(learns, device):
    router = layer_of("deepseek_v3", "DeepseekV3TopkRouter", device, **GROUPS).bfloat16()
    x = torch.randn(2, 25, 32, device=device).bfloat16().requires_grad_()
    router.requires_grad_(learns)
    leaves, kept = [x, router.weight] if learns else [x], []

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            logits = router(x)[0]
        return logits, *torch.autograd.grad(logits, leaves, logits.detach().sin())

    expected = step()
    kept.clear()
    accelerate(block_of(router))
    torch.testing.assert_close(step(), expected)
    assert [t.dtype for t in kept if t.numel() == x.numel()] == [torch.bfloat16] * learns


def test_a_router_follows_a_later_change_of_its_settings():
    router = layer_of("qwen3_moe", "Qwen3MoeTopKRouter")
    report = accelerate(block_of(router))
    router.top_k = 5
    assert router(torch.randn(4, 32))[2].shape == (4, 5)
    assert report.skipped == {"gate": "moe_route: its settings have changed"}


class Detaching(nn.Linear):
    def forward(self, x):
        logits = x @ self.weight.T
        weights, experts = logits.softmax(1).topk(2)
        return logits, weights / weights.sum(1, True).detach(), experts


class Jittering(nn.Linear):
    def forward(self, x):
        logits = x @ self.weight.T
        weights, experts = (logits + self.training * torch.rand_like(logits)).softmax(1).topk(2)
        return logits, weights, experts


class Counting(nn.Linear):
    def forward(self, x):
        logits = x @ self.weight.T
        weights, experts = logits.softmax(1).topk(2)
        self.tokens += len(x)
        return logits, weights, experts


@pytest.mark.parametrize("cls", [Detaching, Jittering, Counting])
def test_a_router_that_does_more_is_left(cls):
    router = cls(32, 8).eval()
    router.tokens = 0
    assert list(accelerate(block_of(router)).skipped) == ["gate"]
    assert type(router) is cls


def routed(layer, device="cpu"):
    torch.manual_seed(1)
    x = 3 * torch.randn(40, 32, device=device, requires_grad=True)
    weights, experts = pk.moe_route(torch.randn(40, layer.num_experts, device=device), 3)
    out = layer(x, experts.long(), weights)
    return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


def assert_accelerated_alike(layer, device):
    expected = routed(layer, device)
    assert accelerate(layer).swapped == {"": "moe"}
    assert max(map(error, routed(layer, device), expected)) < 1e-5


def test_gpt_oss_runs_as_one_operator(calls, device):
    layer = layer_of("gpt_oss", "GptOssExperts", device, num_local_experts=5)
    assert_accelerated_alike(layer, device)
    (options,) = calls["moe"]
    assert options["interleaved"] and options["limit"] == 7 and options["up_offset"] == 1


def clamped_after(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def clamped_far_out(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate.clamp(max=12)) * up


def reversed_halves(self, both):
    up, gate = both.chunk(2, -1)
    return self.act_fn(gate) * up


@pytest.mark.parametrize("gate", [clamped_after, clamped_far_out, reversed_halves])
def test_another_gate_runs_between_our_products(gate, calls, device):
    layer = layer_of("mixtral", "MixtralExperts", device)
    layer.__class__, layer.limit = type("Gated", (type(layer),), {"_apply_gate": gate}), 2.0
    layer.config._experts_implementation_internal = "batched_mm"
    assert_accelerated_alike(layer, device)
    assert calls["moe"] == [{}]


def test_a_hook_on_the_activation_is_still_called():
    layer, seen = layer_of("mixtral", "MixtralExperts"), []
    accelerate(layer)
    with layer.act_fn.register_forward_hook(lambda *_: seen.append(1)):
        routed(layer)
    assert seen


def test_odd_widths_are_served(device):
    options = ALL_ARCHITECTURES["qwen3_moe"][0] | {"moe_intermediate_size": 21}
    model = small_model("qwen3_moe", device, options, experts_implementation="eager")
    report = assert_same_step(model, batch("left", device))
    assert "model.layers.0.mlp.experts" in report.swapped.keys() - report.skipped.keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_models_compile_and_export(name, dtype, device):
    torch.compiler.reset()
    model, ids = small_model(name, device).to(dtype), batch(device=device)["input_ids"]
    accelerate(model)
    expected = model(ids, use_cache=False).logits
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(model, (ids,), {"use_cache": False}).module()
    for form in (compiled, exported):
        assert error(form(ids, use_cache=False).logits, expected) < 1e-5
    compiled(ids, use_cache=False).logits.float().square().mean().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_lora_on_stacked_experts_learns_the_same(name, calls, device):
    config = peft.LoraConfig(
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(small_model(name, device), config)
    accelerate(ours := copy.deepcopy(model))
    for each in (model, ours):
        each(**batch(device=device)).logits.square().mean().backward()
    pairs = [(a, b) for a, b in zip(ours.parameters(), model.parameters(), strict=True)]
    errors = [error(a.grad, b.grad) for a, b in pairs if b.requires_grad]
    assert calls["moe"] and errors and max(errors) < 1e-4
