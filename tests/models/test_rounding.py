"""The search for int4 scales, and calibration."""

import copy

import pytest
import torch
import transformers
from torch import nn

import polykern as pk
from helpers.small_models import batch, error, small_model
from polykern.models import accelerate, quantize
from polykern.models._quantization import calibration


def layer_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype, device=weight.device)
    layer.weight.data.copy_(weight)
    return nn.Sequential(layer)


def correlated(rows, size, device="cpu"):
    mixing = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    return (torch.randn(rows, size) / torch.arange(1, size + 1) @ mixing).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("group_size", [32, 128])
def test_the_search_beats_the_plain_rule(dtype, group_size, device):
    weight = torch.randn(2100, 256).to(device, dtype)
    quantize(model := layer_with(weight), "w4", group_size=group_size)
    plain = pk.quantize_weight(weight, bits=4, group_size=group_size)
    assert error(model[0].weight, weight) < 0.92 * error(
        pk.dequantize_weight(*plain, dtype), weight
    )
    assert (model[0].scale < 0).any() and (model[0].qweight % 16 == 0).any()


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_unusual_groups_are_kept(is_calibrated):
    levels = torch.arange(-8.0, 8).repeat(2)
    rows = [0 * levels, levels, -levels, 1e-30 * levels, 1e30 * levels, 0 * levels + 3]
    model = layer_with(torch.stack([*rows, levels.where(levels != 2, torch.nan)]))
    quantize(model, "w4", calibration=[correlated(99, 32)] if is_calibrated else None)
    torch.testing.assert_close(model[0].weight[:-1], torch.stack(rows), rtol=1e-6, atol=0)
    assert model[0].weight[-1].isnan().any()


@pytest.mark.parametrize("scheme", ["w4", "w8"])
@pytest.mark.parametrize(("samples", "most"), [(4096, 0.5), (64, 0.8), (1, 1.1)])
def test_calibration_lowers_the_error_on_other_inputs(scheme, samples, most, device):
    torch.manual_seed(0)
    weight, x, errors = torch.randn(40, 160).to(device), correlated(999, 160, device), []
    for batches in (None, iter(correlated(samples, 160).split(100))):
        quantize(model := layer_with(weight), scheme, calibration=batches)
        errors.append(error(model(x), x @ weight.T))
    assert errors[1] < most * errors[0]


def test_huge_inputs_that_move_together_are_calibrated():
    weight, x = torch.randn(8, 2048), torch.randn(4096, 2048)
    x[:, :4] = 1e4 * x[:, :1]
    quantize(model := layer_with(weight), "w4", calibration=x.split(512))
    assert error(model(x), x @ weight.T) < 0.05


def recorded_inputs(model, batches, monkeypatch):
    """The Gram matrix that each weight was rounded by."""
    grams, gather = {}, calibration._gather

    def gathering(targets, ready):
        for target, moments in (found := gather(targets, ready)).items():
            grams[target.path, target.weight.name] = [copy.deepcopy(x).take() for x in moments]
        return found

    monkeypatch.setattr(calibration, "_gather", gathering)
    quantize(model, "w4", calibration=batches)
    return grams


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "kimi_linear", "gpt_oss", "rwkv"])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_each_block_sees_what_the_quantised_ones_before_it_give(name, is_accelerated, monkeypatch):
    model, inputs, passes, seen = small_model(name), batch("left"), [], []
    if is_accelerated:
        accelerate(model)
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    grams = recorded_inputs(model, [inputs], monkeypatch)
    assert model.training and model.config.use_cache and len(passes) <= (3 if name == "rwkv" else 1)

    first = "blocks.1.attention.key" if name == "rwkv" else "layers.1.self_attn.q_proj"
    (path,) = [path for path, _ in grams if path.endswith(first)]
    model.get_submodule(path).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    with torch.no_grad():
        model.eval()(**inputs, use_cache=False)
    rows = seen[0][inputs["attention_mask"].bool()]
    assert error(grams[path, "weight"][0], rows.T @ rows) < 1e-4


def test_each_expert_sees_its_own_tokens(monkeypatch):
    model, seen = small_model("mixtral").eval(), []
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, x: seen.extend(x)), torch.no_grad():
        model(**batch())
    rows = seen[0][(seen[1] == 2).any(1)]
    inner = experts._apply_gate(rows @ experts.gate_up_proj[2].T)
    grams = recorded_inputs(model, [batch()], monkeypatch)
    for name, x in (("gate_up_proj", rows), ("down_proj", inner)):
        assert error(grams["model.layers.0.mlp.experts", name][2], x.T @ x) < 1e-5


class Unchained(nn.Module):
    """Its blocks write to their inputs, have steps between them, and one is never called."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, repeats):
        for block in [self.blocks[2], self.blocks[0], *[self.blocks[1]] * repeats]:
            x = block(x).relu_()
        return x


def test_any_model_can_be_calibrated(monkeypatch):
    model, x = Unchained(), torch.randn(50, 32)
    grams = recorded_inputs(model, [(x, 2)], monkeypatch)
    rows = model.blocks[0](model.blocks[2](x).relu()).relu()
    assert error(grams["blocks.1", "weight"][0], rows.T @ rows) < 1e-5
    assert len(grams) == 4 and model.blocks[3].weight.isfinite().all()


def test_an_encoder_and_decoder_gain_from_calibration():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, d_kv=8, num_layers=2)
    model, errors = transformers.T5ForConditionalGeneration(config).eval(), []
    inputs = batch("right") | {"decoder_input_ids": batch()["input_ids"][:, :9]}
    expected = model(**inputs).logits
    for batches in (None, [inputs] * 8):
        report = quantize(model, "w4", calibration=batches)
        errors.append(error(model(**inputs).logits, expected))
        report.undo()
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "calibration must hold a batch"),
        (torch.ones(4, 32), "calibration must be an iterable of batches, .* got torch.Tensor"),
        (["some text"], "got str as a batch"),
        ([torch.ones(4, 32), (torch.ones(4, 32), 1, 2)], "but batch 1 raises TypeError"),
        ([torch.ones(4, 31)], "but batch 0 raises RuntimeError"),
        ([torch.full((4, 32), 1e18)], "calibration gives 1 inputs that are not finite"),
    ],
)
def test_wrong_calibration_changes_nothing(given, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[0].weight.data.fill_(1e6)
    before = list(model.parameters())
    with pytest.raises((TypeError, ValueError), match=f"quantize: .*{message}"):
        quantize(model, "w4", calibration=given)
    assert all(x is y for x, y in zip(model.parameters(), before, strict=True))
    assert not model[0]._forward_pre_hooks and type(model[0]) is nn.Linear
