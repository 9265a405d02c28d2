"""What worked before `accelerate` works after it. tests/sweep tries every architecture."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers import AttentionInterface, AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama import modeling_llama

from helpers.common import run_script
from helpers.small_models import (
    HEADS,
    SIZES,
    assert_same_step,
    batch,
    error,
    small_model,
    training_step,
)
from polykern.models import _declining, accelerate

GPT_OSS = HEADS | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
EAGER = modeling_llama.eager_attention_forward


def with_a_gain(module, q, k, v, mask, scaling, dropout=0.0, gain=None, **kwargs):
    out, weights = EAGER(module, q, k, v, mask, scaling, dropout)
    return out if gain is None else gain * out, weights


def eager_with_a_gain(module, q, k, v, mask, scaling, dropout=0.0, **kwargs):
    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    weights = (q @ k.mT * scaling + mask).softmax(-1)
    return kwargs.get("gain", 1) * (weights @ v).transpose(1, 2), weights


def test_a_keyword_that_the_function_reads_is_never_dropped(calls, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_with_a_gain)
    model = small_model("llama", attn_implementation="eager")
    report = assert_same_step(model, batch() | {"gain": 3.0})
    assert set(report.skipped.values()) == {"attention: it is given gain"}
    assert "attention" not in calls
    model(**batch(), some_other_keyword=1)
    assert "attention" in calls


@pytest.mark.parametrize(
    "function",
    [
        lambda module, q, k, v, mask, **kwargs: EAGER(module, q, k, v, mask, **kwargs),
        lambda module, q, k, v, mask, scaling, dropout, **_: EAGER(
            module, q, k, 2 * v, mask, scaling
        ),
        lambda module, q, k, v, mask, scaling, dropout, **_: EAGER(
            module, q * getattr(module, "gain", 1), k, v, mask, scaling
        ),
    ],
    ids=["passes keywords on", "computes something else", "reads an attribute"],
)
def test_an_unknown_function_is_left(function, calls, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    report = assert_same_step(small_model("llama", attn_implementation="eager"), batch())
    assert set(report.skipped.values()) == {
        'attention: its "eager" function is not one that we know'
    }
    assert "attention" not in calls


def test_an_implementation_that_is_chosen_later_is_obeyed(calls, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "gained", with_a_gain)
    model, plain = small_model("llama"), small_model("llama", attn_implementation="gained")
    accelerate(model)
    model.set_attn_implementation("gained")
    assert error(*(x(**batch(), gain=2).logits for x in (model, plain))) < 1e-5
    assert "attention" not in calls


def test_a_replaced_sdpa_and_a_replaced_rotation_are_obeyed(calls, monkeypatch):
    own = nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", lambda *x, **y: 2 * own(*x, **y)
    )
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    report = assert_same_step(small_model("llama"), batch())
    assert not {"attention", "rope"} & set(calls)
    assert all(reason.count("replaced") == 2 for reason in report.skipped.values())


def test_a_declined_call_is_logged_once_and_the_report_says_why(calls, caplog):
    _declining._log_once.cache_clear()  # Another test in this process may have logged it.
    model, ids = small_model("llama", attn_implementation="eager"), batch()["input_ids"]
    expected, report = model(ids, output_attentions=True).attentions, accelerate(model)
    assert error(model(ids, output_attentions=True).attentions[1], expected[1]) < 1e-4
    assert set(report.skipped.values()) == {"attention: its attention weights may be asked for"}
    assert caplog.text.count("LlamaAttention runs its own code") == 1
    model(ids)
    assert "attention" in calls


def test_a_mask_that_a_hook_edits_under_inference_mode_is_obeyed(device):
    model, inputs = small_model("llama", device).eval(), batch("left", device)

    def as_a_prefix_model(layer, arguments, keywords):
        keywords["attention_mask"][..., :9, 5:9] = True

    model.model.layers[1].register_forward_pre_hook(as_a_prefix_model, with_kwargs=True)
    with torch.inference_mode():
        expected = model(**inputs).logits
        accelerate(model)
        assert error(model(**inputs).logits, expected) < 1e-5


def test_a_shared_configuration_and_per_sample_gradients(calls):
    model = small_model("llama", attn_implementation="eager")
    other = type(model)(model.config)

    def grads():
        def loss(parameters):
            return torch.func.functional_call(model, parameters, batch()["input_ids"]).logits.sum()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    expected = grads()
    accelerate(model)
    other(**batch())
    torch.testing.assert_close(grads(), expected)
    assert not calls


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "gpt_oss"])
def test_continuous_batching(name, calls, device):
    model, prompts = small_model(name, device).eval(), [[5, 6, 7], [9, 10], list(range(3, 40))]

    def generate():
        sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        options = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
        made = model.generate_batch(prompts, options, sizes, warmup=False)
        return sorted(x.generated_tokens for x in made.values())

    expected = generate()
    accelerate(model)
    assert generate() == expected and len(expected[0]) == 4 and "rope" in calls
    assert calls["attention"] and all("cu_seqlens_k" in x for x in calls["attention"][-6:])


@pytest.mark.parametrize("keep", [1, 4])
def test_gemma_4_with_shared_keys_drops_queries_as_before(keep, device, calls):
    options = HEADS | {"head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 4}
    options |= {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    options |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}
    model, ids = (
        small_model("gemma4_text", device, options).eval(),
        batch("none", device)["input_ids"],
    )
    with torch.no_grad():
        expected = model(ids, logits_to_keep=keep).logits
        accelerate(model)
        assert error(model(ids, logits_to_keep=keep).logits, expected) < 1e-4
    assert len(calls["attention"]) == 4


@pytest.mark.parametrize("how", ["accelerate", "by name"])
def test_a_packed_batchs_offsets_do_not_reach_the_vision_tower(how):
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    text = SIZES | HEADS | {"model_type": "llama"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=95)
    model, ids = transformers.LlavaForConditionalGeneration(config), torch.randint(2, 95, (1, 40))
    ids[0, 1:17] = ids[0, 21:37] = 95
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 32, 32)}
    inputs |= {"position_ids": torch.arange(20).repeat(1, 2)}
    inputs |= {f"cu_seq_lens_{x}": torch.tensor([0, 20, 40]) for x in "qk"}
    expected = training_step(model, inputs)["logits"]
    accelerate(model) if how == "accelerate" else model.set_attn_implementation("polykern")
    assert error(training_step(model, inputs)["logits"], expected) < 1e-5


def test_other_ranks_experts_reach_no_gradient(device, monkeypatch):
    config = AutoConfig.for_model(
        "gpt_oss", hidden_size=64, intermediate_size=64, num_local_experts=4
    )
    config._experts_implementation_internal = "grouped_mm"
    layer = GptOssExperts(config).to(device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.1)
    layer._is_expert_parallel = True
    x = torch.randn(64, 64, device=device, requires_grad=True)
    choices = torch.rand(64, 8, device=device).topk(2).indices.clamp(max=4)
    weights = torch.rand(64, 2, device=device) * (choices < 4)

    def grads(choices):
        return torch.autograd.grad(
            layer(x, choices, weights).square().sum(), [x, *layer.parameters()]
        )

    expected = grads(choices % 4)
    assert accelerate(layer).swapped == {"": "moe"}
    # Memory that nothing has written then holds NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        torch.testing.assert_close(grads(choices), expected, rtol=1e-4, atol=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)


def test_experts_that_change_dtype_later_keep_working():
    model = small_model("qwen3_moe", experts_implementation="eager")
    expected, report = copy.deepcopy(model).double()(**batch()).logits, accelerate(model)
    assert error(model.double()(**batch()).logits, expected) < 1e-6
    assert "model.layers.0.mlp.experts" not in report.skipped


def test_pickles_run_in_a_process_that_has_imported_nothing_of_ours(tmp_path):
    by_name = {"attn_implementation": "polykern", "experts_implementation": "polykern"}
    models = [small_model("phi3", options=HEADS), small_model("gpt_oss", options=GPT_OSS)]
    for model in models:
        accelerate(model)
    models.append(small_model("gpt_oss", options=GPT_OSS, **by_name))
    ids = batch()["input_ids"]
    for i, model in enumerate(models):
        torch.save((model.eval(), ids, model(ids).logits), tmp_path / f"{i}.pt")
        assert b"polykern.models" in (tmp_path / f"{i}.pt").read_bytes()
    script = f"""
        import torch
        for i in (2, 1, 0):
            model, ids, logits = torch.load(f"{tmp_path}/{{i}}.pt", weights_only=False)
            print(torch.allclose(model(ids).logits, logits, atol=1e-5))
    """
    assert run_script(script).split() == ["True"] * 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_batch_norm_layers_can_be_scripted_traced_fused_and_compiled(calls):
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    plain(x := torch.randn(5, 3, 4, 4))
    model, expected = copy.deepcopy(plain.eval()), plain(x)
    accelerate(model)
    fused = torch.ao.quantization.fuse_modules(model, ["0", "1", "2"])
    assert isinstance(fused[1], nn.Identity)
    for changed in (fused, torch.jit.script(model), torch.fx.symbolic_trace(model), model):
        torch.testing.assert_close(changed(x), expected)
    assert len(calls["batch_norm"]) == 2
    graphs = []
    for module in (model, plain):
        torch.compile(lambda x, m=module: m(x), backend=lambda g, _: graphs.append(g.code) or g)(x)
    assert ["polykern" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("how", ["eager", "by name", "declined"])
def test_models_compile_whole(how):
    torch.compiler.reset()
    inputs, graphs = batch("left"), []
    if how == "declined":
        inputs["output_attentions"] = True
    name = {"eager": "eager", "by name": "polykern", "declined": "eager"}[how]
    model = small_model("llama", attn_implementation=name)
    expected, report = model(**inputs, use_cache=False).logits, accelerate(model)
    model.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    real = batch("left")["attention_mask"].bool()
    assert error(model(**inputs, use_cache=False).logits[real], expected[real]) < 1e-5
    assert ("polykern.attention" in graphs[0]) == (how != "declined")
    assert ("weights may be asked for" in str(report)) == (how == "declined")


def test_a_patch_that_comes_after_accelerate_is_obeyed(monkeypatch):
    model, plain = small_model("llama"), small_model("llama")
    accelerate(model)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert error(*(x(**batch()).logits for x in (model, plain))) < 1e-5
