"""Models that add a learnt bias to their scores."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from helpers.small_models import batch, error, small_model
from polykern.models import accelerate

VISION = {"image_size": 32, "patch_size": 4, "drop_path_rate": 0.0}
CONFIGS = {
    "t5": {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
    "swin": VISION | {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4},
    "beit": VISION
    | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "use_relative_position_bias": True},
}


@pytest.mark.parametrize(
    ("name", "padding"),
    [("t5", "none"), ("t5", "right"), ("t5", "left"), ("swin", None), ("beit", None)],
)
def test_results_and_the_gradients_of_the_biases_stay(name, padding, calls, device):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(name, **CONFIGS[name])).to(device).eval()
    biases = [x for path, x in model.named_parameters() if "relative" in path]
    for bias in biases:
        bias.data.normal_()
    inputs = {"pixel_values": torch.randn(3, 3, 32, 32, device=device)}
    if padding:
        text = batch(padding, device)
        inputs = {x: text[x] for x in ("input_ids", "attention_mask")}
        inputs |= {f"decoder_{x}": y for x, y in inputs.items()}

    def run():
        out = model(**inputs).last_hidden_state
        return out, *torch.autograd.grad(out.sin().sum(), biases)

    expected, report = run(), accelerate(model)
    assert all(error(a, b) < 2e-4 for a, b in zip(run(), expected, strict=True))
    assert not any("attention:" in reason for reason in report.skipped.values())
    assert any(x["mask"].requires_grad for x in calls["attention"])


def test_small_windows_train_on_sdpa_in_16_bits_and_infer_on_ours(calls, gpu):
    config = AutoConfig.for_model("swin", **CONFIGS["swin"])
    model = AutoModel.from_config(config).to(gpu, torch.bfloat16)
    pixels, report = torch.randn(3, 3, 32, 32).to(gpu, torch.bfloat16), accelerate(model)
    model(pixels)
    assert "attention" not in calls and "64 keys or fewer" in str(report)
    with torch.no_grad():
        model(pixels)
    assert len(calls["attention"]) == 2


def test_a_vision_transformer_infers_on_sdpa_in_16_bits_and_trains_on_ours(calls, gpu):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("vit", num_hidden_layers=2, **sizes)
    model = AutoModel.from_config(config).to(gpu, torch.bfloat16)
    pixels, report = torch.randn(2, 3, 224, 224).to(gpu, torch.bfloat16), accelerate(model)
    with torch.no_grad():
        model(pixels)
    assert "attention" not in calls and "sdpa is faster" in str(report)
    model(pixels)
    assert len(calls["attention"]) == 2


@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_that_the_caller_learns_gets_its_gradient(heads, calls):
    model, ids = small_model("llama"), batch()["input_ids"]
    mask = torch.zeros(1, heads, 21, 21, requires_grad=True)
    expected = torch.autograd.grad(model(ids, attention_mask=mask).logits.sum(), mask)
    assert not accelerate(model).skipped
    got = torch.autograd.grad(model(ids, attention_mask=mask).logits.sum(), mask)
    assert error(*got, *expected) < 1e-4 and calls["attention"]
