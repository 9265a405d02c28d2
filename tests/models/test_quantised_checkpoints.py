"""A quantised model loads as it was saved, or something raises."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from helpers.common import run_script
from helpers.small_models import batch, error, small_model
from polykern.models import quantize


def logits(model):
    return model.eval()(batch()["input_ids"]).logits


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


def change_tensors(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def without_placeholders(tensors):
    return {name: x for name, x in tensors.items() if x.numel()}


def test_it_does_not_load_without_polykern(tmp_path):
    model = small_model("llama")
    quantize(model, "w8")
    again = reloaded(model, tmp_path / "saved")
    again.save_pretrained(tmp_path / "saved again")
    model.save_pretrained(tmp_path / "as Trainer does", state_dict=model.state_dict())
    quantize(experts := small_model("mixtral"), "w4", include="experts")
    experts.save_pretrained(tmp_path / "experts alone")
    script = f"""
        import glob, polykern, transformers
        for folder in glob.glob("{tmp_path}/*"):
            try:
                transformers.AutoModelForCausalLM.from_pretrained(folder)
            except RuntimeError as error:
                print("mismatched" in str(error))
    """
    assert run_script(script).split() == ["True"] * 4
    assert "model.layers.0.mlp.up_proj.weight" not in model.state_dict()
    load_model(again, tmp_path / "saved" / "model.safetensors")


@pytest.mark.parametrize("given", ["one block", "the body", "a wrapper"])
def test_a_model_reloads_whatever_quantize_was_given(given, tmp_path):
    model = small_model("llama")
    parts = {"one block": model.model.layers[1], "the body": model.model}
    quantize(parts.get(given, torch.nn.Sequential(model)), "w4")
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_parts_keep_their_different_schemes(tmp_path):
    model = small_model("llama")
    for block, scheme in zip(model.model.layers, ("w8", "w4"), strict=True):
        quantize(block, scheme)
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_a_model_that_shares_the_configuration_is_saved_as_it_is(tmp_path):
    model = small_model("llama")
    other = type(model)(model.config)
    quantize(model, "w8")
    assert torch.equal(logits(reloaded(other, tmp_path)), logits(other))
    assert model.config.quantization_config.scheme == "w8"


@pytest.mark.parametrize("leaf", ["qweight", "scale"])
@pytest.mark.parametrize("fault", ["missing", "short"])
def test_missing_or_misshapen_codes_raise(leaf, fault, tmp_path):
    model, key = small_model("llama"), f"model.layers.1.mlp.up_proj.{leaf}"
    quantize(model, "w8")
    model.save_pretrained(tmp_path)
    change_tensors(
        tmp_path,
        lambda x: x | {key: x[key][1:]} if fault == "short" else {n: x[n] for n in x if n != key},
    )
    with pytest.raises(ValueError, match=f"checkpoint must hold {key}"):
        AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


def test_codes_that_the_configuration_does_not_list_raise(tmp_path):
    model = small_model("llama")
    quantize(model, "w8")
    model.save_pretrained(tmp_path)
    change_tensors(tmp_path, without_placeholders)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["layers"].popitem()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("change", [dict, without_placeholders])
def test_a_new_number_of_labels_gives_a_new_head_on_request(change, tmp_path):
    config = copy.deepcopy(small_model("llama").config)
    config.num_labels = 5
    model = AutoModelForSequenceClassification.from_config(config)
    assert "score" in quantize(model, "w8").swapped
    model.save_pretrained(tmp_path)
    change_tensors(tmp_path, change)
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path, num_labels=3)
    new = type(model).from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert logits(new).shape == (3, 3) and 0.05 < new.score.weight.std() < 0.2
    assert torch.equal(new.model(**batch())[0], model.model(**batch())[0])


def test_the_float32_layers_of_a_float16_t5_stay_so(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, d_kv=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "floats")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "floats", dtype="float16")
    quantize(model, "w8")
    loaded, ids = reloaded(model, tmp_path / "quantised"), batch()["input_ids"]
    mlp = loaded.encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)
    assert torch.equal(*(x(ids, decoder_input_ids=ids).logits for x in (loaded, model)))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_float_weights_load_as_floats(name):
    model, other = small_model(name), small_model(name)
    quantize(model, "w8")
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits(model), logits(other))


@pytest.mark.parametrize("name", ["llama", "rwkv"])
def test_writing_to_a_weight_leaves_the_layer_alone(name):
    model = small_model(name)
    layers = [model.get_submodule(x) for x in quantize(model, "w8").swapped]
    expected = logits(model)
    for layer in layers:
        layer.weight.mul_(2).sub_(1)
        with torch.no_grad():
            layer.weight.div_(layer.weight.abs().max()).mul_(2 if name == "llama" else 3)
            with pytest.raises(RuntimeError, match="this update would be lost"):
                layer.weight.add_(1)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a8w8_compiles_and_exports_with_gradients_on_and_only_backward_raises(how, device):
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 8)).to(device)
    x = torch.randn(5, 64, device=device)
    quantize(model, "a8w8")
    if how == "compile":
        traced = torch.compile(model, fullgraph=True)
    else:
        traced = torch.export.export(model, (x,)).module()
    y = traced(x)
    assert error(y, model(x)) < 1e-3
    with pytest.raises(RuntimeError, match='"a8w8" has no gradient'):
        y.sum().backward()
