"""PEFT's adapters on quantised layers."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from helpers.small_models import batch, error, small_model
from polykern.models import QuantizationConfig, accelerate, dequantize, quantize

peft = pytest.importorskip("peft")


def logits(model):
    return model.eval()(batch()["input_ids"]).logits


def build(name):
    if name != "gpt2":
        return small_model(name)
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def adapted(model, **options):
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


def quantised_layers(model):
    return [name for name, x in model.named_modules() if hasattr(x, "qweight")]


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_moe"])
@pytest.mark.parametrize("first", ["quantize", "adapter"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safely", [False, True])
def test_a_merge_keeps_what_was_learnt(name, first, options, safely, tmp_path):
    model = build(name)
    if options and name == "qwen2_moe":
        options = options | {"target_modules": ["q_proj"]}  # PEFT has no DoRA for experts.
    if first == "quantize":
        quantize(model, "w4")
    tuned = adapted(model, **options)
    trained = [x for x in tuned.parameters() if x.requires_grad]
    if first == "adapter":
        quantize(tuned, "w4")
    expected = logits(tuned)
    assert all(grad.any() for grad in torch.autograd.grad(expected.square().sum(), trained))
    assert any(name.endswith("base_layer") for name in quantised_layers(tuned))
    with tuned.disable_adapter():
        assert error(logits(tuned), expected) > 0.05

    merged = tuned.merge_and_unload(safe_merge=safely)
    assert error(logits(merged), expected) < 1e-4
    merged.save_pretrained(tmp_path)
    assert error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 1e-4


def test_unloading_leaves_the_layers_quantised_and_unmerging_restores_their_values():
    quantize(model := build("llama"), "w4")
    expected, layers = logits(model), quantised_layers(model)
    assert quantised_layers(adapted(model).unload()) == layers
    tuned = adapted(model)
    tuned.merge_adapter()
    tuned.unmerge_adapter()
    assert error(logits(tuned.unload()), expected) < 1e-5


def test_a_merged_model_can_be_quantised_again():
    quantize(model := build("llama"), "w4")
    merged = adapted(model, target_modules=["q_proj"]).merge_and_unload()
    expected = logits(merged)
    assert len(quantize(merged, "w8").swapped) == 2
    assert error(logits(merged), expected) < 0.02


def test_an_adapter_for_experts_is_never_loaded_in_part(tmp_path):
    adapted(build("mixtral")).save_pretrained(tmp_path)
    quantize(model := build("mixtral"), "w8")
    with pytest.raises(RuntimeError, match='exclude="experts"'):
        peft.PeftModel.from_pretrained(model, tmp_path)
    quantize(model := build("mixtral"), "w8")
    before = logits(model)
    with pytest.raises(RuntimeError, match='exclude="experts"'):
        model.load_adapter(tmp_path)
    assert torch.equal(logits(model), before)
    quantize(model := build("mixtral"), "w8", exclude="experts")
    loaded = peft.PeftModel.from_pretrained(model, tmp_path)
    assert error(logits(loaded), logits(adapted(build("mixtral")))) < 0.2


def test_modules_to_save_are_trained_whole():
    quantize(model := build("llama"), "w4")
    tuned = adapted(model, target_modules=["q_proj"], modules_to_save=["mlp", "o_proj"])
    logits(tuned).square().sum().backward()
    trained = [name for name, x in tuned.named_parameters() if x.grad is not None]
    assert sum("modules_to_save" in name for name in trained) == 2 * 4


def test_layers_follow_a_model_that_peft_has_widened(tmp_path):
    build("llama").save_pretrained(tmp_path)
    options = {"quantization_config": QuantizationConfig("w4"), "dtype": torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    tuned = adapted(peft.prepare_model_for_kbit_training(model))
    expected = logits(tuned)
    assert error(logits(tuned.merge_and_unload()), expected) < 1e-5


def test_dequantize_leaves_an_adapters_base_frozen():
    quantize(model := build("llama"), "w8")
    dequantize(tuned := adapted(model))
    assert all(x.requires_grad == ("lora_" in name) for name, x in tuned.named_parameters())


@pytest.mark.parametrize("how", ["peft", "transformers"])
def test_trainer_trains_and_the_adapter_reloads(how, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    config = {"quantization_config": QuantizationConfig("w4")}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", **config)
    accelerate(model)
    if how == "peft":
        model = adapted(model, init_lora_weights=True, task_type="CAUSAL_LM")
    else:
        model.add_adapter(peft.LoraConfig(target_modules="all-linear"))
    ids = batch()["input_ids"]
    before = model(ids, labels=ids).loss.item()
    options = {"max_steps": 8, "learning_rate": 1e-2, "gradient_checkpointing": True, "bf16": True}
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, **options)
    data = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert model(ids, labels=ids).loss < before - 0.5

    again = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", **config)
    assert len(quantised_layers(again)) == 14 and error(logits(again), logits(model)) < 1e-4
