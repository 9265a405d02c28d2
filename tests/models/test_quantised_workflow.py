"""From a float checkpoint to a tuned and merged one, on each device."""

import pytest
import transformers
from transformers import AutoModelForCausalLM

from helpers.small_models import batch, error, small_model
from polykern.models import QuantizationConfig, accelerate, quantize

peft = pytest.importorskip("peft")


def logits(model):
    return model.eval()(batch()["input_ids"].to(model.device)).logits.float().cpu()


@pytest.mark.parametrize("name", ["llama", "qwen2_moe"])
def test_calibration_lowers_the_error(name, device):
    expected = logits(small_model(name))
    quantize(plain := small_model(name).to(device), "w4")
    quantize(calibrated := small_model(name).to(device), "w4", calibration=[batch()["input_ids"]])
    assert error(logits(calibrated), expected) < error(logits(plain), expected)


@pytest.mark.parametrize("name", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_is_loaded_tuned_and_merged(name, dtype, device, tmp_path):
    small_model(name).save_pretrained(tmp_path / "floats")
    options = {"quantization_config": QuantizationConfig("w4"), "dtype": dtype}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", device_map=device, **options)
    assert {x.device.type for x in model.state_dict().values()} == {device}
    accelerate(model)
    adapter = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
    tuned, ids = peft.get_peft_model(model, adapter), batch()["input_ids"]

    def loss(model):
        return model.eval()(ids.to(device), labels=ids.to(device)).loss.item()

    before = loss(tuned)
    settings = {"max_steps": 12, "learning_rate": 2e-2, "use_cpu": device == "cpu"}
    arguments = transformers.TrainingArguments(tmp_path / "run", **settings)
    data = [{"input_ids": row, "labels": row} for row in ids]
    transformers.Trainer(tuned, arguments, train_dataset=data).train()
    after = loss(tuned)
    assert after < before - 0.5

    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", device_map=device)
    assert loss(again) == pytest.approx(after, abs=0.05)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_layers_that_do_not_fit_wait_on_the_host(name, gpu, tmp_path):
    small_model(name).save_pretrained(tmp_path)
    places = dict.fromkeys(("embed_tokens", "norm", "rotary_emb", "layers.0"), 0)
    places = {f"model.{x}": place for x, place in (places | {"layers.1": "cpu"}).items()}
    whole, offloaded = (
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=QuantizationConfig("w8"), device_map=device_map
        )
        for device_map in (gpu, places | {"lm_head": 0})
    )
    assert all(x.is_meta for x in offloaded.model.layers[1].state_dict().values())
    assert error(logits(offloaded), logits(whole)) < 1e-2
