import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model, save_model
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from helpers.small_models import batch, error, small_model
from polykern.models import accelerate, quantize

ERRORS = {"a8w8": 0.06, "w8": 0.04, "w4": 0.5}
NAMES = ["llama", "qwen2_moe", "rwkv", "kimi_linear"]
STORED = Path(__file__).parents[1] / "data" / "checkpoints_format_1"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scheme", ERRORS)
def test_results_stay_near_and_undo_restores_them(name, scheme, device):
    model, inputs = small_model(name, device).eval(), batch("none", device)
    report = quantize(model, scheme)
    assert {x for name, x in report.swapped.items() if not name.endswith(".experts")} == {scheme}
    assert "it is the output layer" in report.skipped.values()
    logits = model(**inputs).logits
    assert model.generate(inputs["input_ids"][:1], max_new_tokens=3).shape == (1, 24)
    expected = small_model(name, device).eval()(**inputs).logits
    assert 0 < ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < ERRORS[scheme]
    report.undo()
    assert torch.equal(model(**inputs).logits, expected)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_loads_what_was_saved(name, scheme, dtype, tmp_path):
    model = small_model(name, dtype=dtype).eval()
    accelerate(model)
    quantize(model, scheme)
    model.save_pretrained(tmp_path)
    loaded, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    accelerate(loaded)
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)


def test_a_checkpoint_loads_without_its_head(tmp_path):
    model = small_model("llama").eval()
    quantize(model, "w4")
    model.save_pretrained(tmp_path)
    body = AutoModel.from_pretrained(tmp_path)
    assert torch.equal(body(**batch())[0], model.model(**batch())[0])


@pytest.mark.parametrize("scheme", ERRORS)
def test_checkpoints_of_format_1_load_whole(scheme):
    """Users hold files like these, so they must never be regenerated."""
    model, faults = AutoModelForCausalLM.from_pretrained(STORED / scheme, output_loading_info=True)
    assert not any(faults.values())
    logits = model(torch.arange(16)[None]).logits
    assert error(logits, load_file(STORED / "logits.safetensors")[scheme]) < 1e-5


def test_a_checkpoint_of_format_2_loads_whole():
    """It has experts, two schemes and negative scales, and must never be regenerated either."""
    folder = STORED.with_name("checkpoints_format_2")
    model, faults = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values())
    logits = model(torch.arange(16)[None]).logits
    assert error(logits, load_file(folder / "logits.safetensors")["logits"]) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format_version must be 1 or 2, or polykern is too old, got 3"),
        ({"format_version": 2, "experts": {"a.down_proj": [2, 4]}}, r"must be \[E, N, K\]"),
        ({"format_version": 2, "experts": {}, "schemes": {"a": 4}}, r"schemes\['a'\] must be"),
        ({"scheme": "w2"}, "scheme must be one of .* got 'w2'"),
        ({"layers": None}, "layers must be a mapping"),
        ({"layers": {"lm_head": 32}}, r"layers\['lm_head'\] must be \[N, K\]"),
        ({"layers": {"lm_head": [16, "32"]}}, r"layers\['lm_head'\] must be \[N, K\]"),
    ],
)
def test_a_configuration_that_cannot_be_read_says_why(change, message, tmp_path):
    shutil.copytree(STORED / "w4", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(tmp_path)


def plain_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 10), nn.Linear(10, 4))


@pytest.mark.parametrize("scheme", ERRORS)
def test_any_model_saves_to_safetensors(scheme, tmp_path):
    model, other, x = plain_model(0), plain_model(1), torch.randn(5, 64)
    quantize(model, scheme)
    save_model(model, tmp_path / "model.safetensors")
    quantize(other, scheme)
    load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(x), model(x))


@pytest.mark.parametrize(("scheme", "group_size"), [("w4", 64), ("w8", 64), ("w8", None)])
def test_a_layer_takes_the_groups_that_it_was_saved_with(scheme, group_size, tmp_path):
    """The default for "w4" was once 64, and the second layer stays in floats with that."""
    model, other, x = plain_model(0), plain_model(1), torch.randn(5, 64)
    quantize(model, scheme, group_size=group_size)
    save_model(model, tmp_path / "model.safetensors")
    quantize(other, scheme, group_size=32 if group_size else None)
    load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(x), model(x))


def test_scales_survive_a_change_of_dtype():
    model, x = plain_model(0), torch.randn(5, 64)
    report = quantize(model, "w4")
    assert report.skipped == {"3": "groups of 32 do not divide its 10 inputs"}
    scale, expected = model[0].scale.clone(), model(x)
    assert error(model.bfloat16()(x.bfloat16()), expected) < 0.02
    assert torch.equal(model[0].scale, scale)
    assert model[0].weight.dtype == torch.bfloat16


def test_weight_only_layers_pass_gradients_and_a8w8_says_it_has_none():
    x, grads = torch.randn(5, 64, requires_grad=True), []
    for scheme in (None, "w8"):
        model = plain_model(0)
        if scheme:
            quantize(model, scheme)
        grads += torch.autograd.grad(model(x).sum(), x)
    assert error(*grads) < 0.02
    quantize(model := plain_model(0), "a8w8")
    with pytest.raises(RuntimeError, match='"a8w8" has no gradient'):
        model(x).sum().backward()


def test_layers_whose_parents_read_their_weights_still_work():
    torch.manual_seed(0)
    model, x = (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
        torch.randn(2, 5, 64),
    )
    with torch.no_grad():
        expected = model(x)
        assert list(quantize(model, "w8").swapped) == ["linear1", "linear2"]
        assert 0 < error(model(x), expected) < 0.01


def test_wrong_arguments_change_nothing():
    model = plain_model(0)
    with pytest.raises(ValueError, match=r"quantize: scheme must be one of .* got 'w2'"):
        quantize(model, "w2")
    with pytest.raises(ValueError, match=r"quantize: group_size must be .* got 64"):
        quantize(model, "a8w8", group_size=64)
    with pytest.raises(ValueError, match=r"quantize: exclude must match modules, got 'lm_haed'"):
        quantize(model, "w8", exclude=["0", "lm_haed"])
    with pytest.raises(TypeError, match=r"quantize: include must be glob patterns .* got .*Linear"):
        quantize(model, "w8", include=[model[0]])
    assert type(model[0]) is nn.Linear
    quantize(model, "w8")
    with pytest.raises(ValueError, match="must not be quantised already"):
        quantize(model, "w4")
