import pickle

import pytest
import torch
import transformers
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe
from transformers.models.rwkv import modeling_rwkv as rwkv

from helpers import layers
from polykern._check.drivers import TorchDriver
from polykern.torch import nn


@pytest.fixture
def driver(device):
    return TorchDriver(device)


@pytest.mark.parametrize("name", layers.MIXERS)
def test_sequences_stay_apart(name, driver):
    layers.check_sequences_stay_apart(name, driver)


@pytest.mark.parametrize("name", layers.MIXERS)
def test_decoding_equals_one_pass(name, driver):
    layers.check_decoding(name, driver)


@pytest.mark.parametrize("name", layers.LAYERS)
def test_compiling_and_pickling_change_nothing(name, driver):
    torch.compiler.reset()
    eager = layers.build(name, driver)
    copy = pickle.loads(pickle.dumps(eager))
    compiled = torch.compile(copy, fullgraph=True, dynamic=True, backend="aot_eager")
    got = layers.results_and_gradients(copy, driver, compiled)
    for key, expected in layers.results_and_gradients(eager, driver).items():
        layers.assert_close(got[key], expected)


@pytest.mark.parametrize("sizes", [(2, 9), (1, 1)], ids=["busy", "idle experts"])
@pytest.mark.parametrize("name", layers.LAYERS)
def test_bfloat16_by_autocast_and_by_weights(name, sizes, driver):
    layer, x = layers.build(name, driver), layers.tokens(driver, *sizes)
    expected = layer(x)
    with torch.autocast(driver.device, torch.bfloat16):
        cast = layer(x)
    cast.float().square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    for got in (cast, layer.bfloat16()(x.bfloat16())):
        assert (got.float() - expected).norm() < 0.1 * expected.norm()


def test_idle_experts_get_no_gradient(driver):
    layer = layers.build("experts", driver).bfloat16()
    layer(layers.tokens(driver, 1, 1).bfloat16()).square().sum().backward()
    assert layer.experts.down_proj.grad.flatten(1).any(1).sum() == layer.top_k


@pytest.mark.parametrize("name", layers.LAYERS)
def test_no_tokens(name, driver):
    layer = layers.build(name, driver)
    y = layer(layers.tokens(driver, 2, 0))
    y.sum().backward()
    assert y.shape == (2, 0, layers.WIDTH)


def randomised(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.normal_(0, 0.3)
    return module


def assert_same(ours, theirs, weights):
    ours.load_state_dict(weights)
    x = torch.randn(2, 70, 32, requires_grad=True)
    results = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in (ours(x), theirs(x))]
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


def with_three_convolutions(weights, sizes):
    parts = weights.pop("conv1d.weight").split(sizes)
    return weights | {f"{name}_conv1d.weight": x for name, x in zip("qkv", parts, strict=True)}


def test_kimi_delta_attention_matches_kimi_linear():
    config = transformers.KimiLinearConfig(hidden_size=32, linear_num_heads=3, linear_head_dim=16)
    theirs = randomised(kimi.KimiLinearDeltaAttention(config, 0))
    names = {"forget_gate.": "", "f_a_proj": "f_proj.0", "f_b_proj": "f_proj.1"}
    names |= {"g_a_proj": "g_proj.0", "g_b_proj": "g_proj.1"}
    weights = with_three_convolutions(theirs.state_dict(), 48)
    for old, new in names.items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    weights |= {"A_log": weights["A_log"].flatten(), "g_proj.1.bias": torch.zeros(48)}
    ours = nn.KimiDeltaAttention(32, head_dim=16, num_heads=3, norm_eps=config.rms_norm_eps)
    assert_same(ours, theirs, weights)


@pytest.mark.parametrize("value_size", [24, 512])
def test_gated_delta_net_matches_qwen3_5(value_size):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    config = transformers.Qwen3_5TextConfig(
        hidden_size=32, linear_value_head_dim=value_size, **heads
    )
    theirs, sizes = randomised(qwen3_5.Qwen3_5GatedDeltaNet(config, 0)), [32, 32, 4 * value_size]
    weights = with_three_convolutions(theirs.state_dict(), sizes)
    parts = weights.pop("in_proj_qkv.weight").split(sizes)
    weights |= {f"{name}_proj.weight": x for name, x in zip("qkv", parts, strict=True)}
    names = {"in_proj_z": "g_proj", "in_proj_a": "a_proj", "in_proj_b": "b_proj"}
    for old, new in (names | {"out_proj": "o_proj", "norm": "o_norm"}).items():
        weights[f"{new}.weight"] = weights.pop(f"{old}.weight")
    ours = nn.GatedDeltaNet(32, value_size / 16, 16, 2, 4, norm_eps=config.rms_norm_eps)
    assert_same(ours, theirs, weights)


def test_attention_matches_qwen3():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Qwen3Config(hidden_size=32, attn_implementation="sdpa", **heads)
    theirs, rotary = randomised(qwen3.Qwen3Attention(config, 0)), qwen3.Qwen3RotaryEmbedding(config)
    ours = nn.Attention(32, 4, 2, 16, qk_norm=True, rope_theta=config.rope_parameters["rope_theta"])
    assert_same(
        ours, lambda x: theirs(x, rotary(x, torch.arange(70)[None]), None)[0], theirs.state_dict()
    )


def test_time_mixing_matches_rwkv():
    theirs = randomised(rwkv.RwkvSelfAttention(transformers.RwkvConfig(hidden_size=32)))
    assert_same(nn.RwkvTimeMix(32), lambda x: theirs(x)[0], theirs.state_dict())


def test_experts_match_qwen3_and_kimi():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(num_experts=6, norm_topk_prob=False, **sizes)
    theirs = randomised(qwen3_moe.Qwen3MoeSparseMoeBlock(config))
    assert_same(nn.MixtureOfExperts(32, 8, 6, 2, norm_topk_prob=False), theirs, theirs.state_dict())

    config = transformers.KimiLinearConfig(num_local_experts=6, **sizes)
    theirs = randomised(kimi.KimiLinearMoE(config))
    ours = nn.MixtureOfExperts(32, 8, 6, 2, "sigmoid", True, config.routed_scaling_factor, 1)
    assert_same(ours, theirs, theirs.state_dict())


def test_the_delta_rule_layers_have_the_parameters_of_flas():
    """With the default arguments, in fla 0.6.2."""

    def shapes(kind):
        with torch.device("meta"):
            return {name: tuple(x.shape) for name, x in kind().state_dict().items()}

    def shared(keys, values, heads, value_size):
        sizes = {"q": keys, "k": keys, "v": values}
        return (
            {f"{name}_proj.weight": (size, 2048) for name, size in (sizes | {"b": heads}).items()}
            | {f"{name}_conv1d.weight": (size, 1, 4) for name, size in sizes.items()}
            | {"A_log": (heads,), "o_norm.weight": (value_size,), "o_proj.weight": (2048, values)}
        )

    low_rank = {
        f"{x}_proj.{i}.weight": s for x in "fg" for i, s in enumerate([(128, 2048), (2048, 128)])
    }
    biases = {"dt_bias": (2048,), "g_proj.1.bias": (2048,)}
    assert shapes(nn.KimiDeltaAttention) == shared(2048, 2048, 16, 128) | low_rank | biases
    gates = {"dt_bias": (6,), "a_proj.weight": (6, 2048), "g_proj.weight": (3072, 2048)}
    assert shapes(nn.GatedDeltaNet) == shared(1536, 3072, 6, 512) | gates


def test_initial_values_follow_the_seed_and_the_published_ranges():
    def made(seed):
        torch.manual_seed(seed)
        return nn.KimiDeltaAttention(64, head_dim=32, num_heads=8).requires_grad_(False)

    layer = made(0)
    torch.testing.assert_close(layer.state_dict(), made(0).state_dict())
    assert not torch.equal(layer.A_log, made(1).A_log)
    steps = torch.nn.functional.softplus(layer.dt_bias)
    assert 1 <= layer.A_log.exp().min() < layer.A_log.exp().max() <= 16
    assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert layer.q_proj.weight.std() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Attention(16, 4, 3), "Attention: num_kv_heads must divide 4"),
        (lambda: nn.Attention(16, 4).new_cache(2), "max_length must be an int"),
        (lambda: nn.Attention(16, 4)(torch.ones(2, 3, 8)), r"x must have shape \[B,T,16\]"),
        (lambda: nn.GatedDeltaNet(expand_v=0.3), "expand_v must make"),
        (lambda: nn.KimiDeltaAttention(safe_gate=True), "lower_bound must be given"),
        (lambda: nn.MixtureOfExperts(16, 8, 4, 5), "top_k must be between 1 and 4"),
        (lambda: nn.GatedMLP(16, 8, "tanh"), "activation must be one of"),
        (lambda: nn.ShortConvolution(16, 9), "kernel_size must be between 1 and 8"),
        (lambda: nn.ShortConvolution(16).new_cache(1, dtype="int8"), "dtype must be one of"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("name", layers.MIXERS)
def test_a_bad_call_leaves_the_cache_alone(name):
    driver = TorchDriver()
    layer, x = layers.build(name, driver), layers.tokens(driver, 2, 5)
    cache = layer.new_cache(2, 8)
    with pytest.raises(RuntimeError, match="cache has no gradient"):
        layer(x, cache=cache)
    with torch.no_grad():
        with pytest.raises(ValueError, match="valid must"):
            layer(x, valid=torch.tensor([[0, 5], [2, 9]]), cache=cache)
        with pytest.raises(ValueError, match="cache must have a row for each of the 1 sequences"):
            layer(x[:1], cache=cache)
        with pytest.raises(ValueError, match="cache must come from this layer's new_cache"):
            layer(x, cache={})
    assert not any(tensor.any() for tensor in cache.values())
