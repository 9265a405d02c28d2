"""What `quantize` takes, what it does to those modules, and `dequantize`."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.falcon.modeling_falcon import FalconLinear

import polykern as pk
from helpers.small_models import batch, error, small_model, training_step
from polykern.models import accelerate, dequantize, quantize


def logits(model):
    return model.eval()(batch(device=model.device)["input_ids"]).logits


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "q_proj"}, ["0.self_attn.q_proj", "1.self_attn.q_proj"]),
        ({"include": ["*.1.*.[kv]_proj"]}, ["1.self_attn.k_proj", "1.self_attn.v_proj"]),
        ({"include": "mlp", "exclude": ("layers.0", "gate*", "up_proj")}, ["1.mlp.down_proj"]),
        ({"include": ["*", "lm_head"], "exclude": "model"}, ["lm_head"]),
        ({"include": "*", "exclude": "model"}, []),
    ],
)
def test_patterns_choose_the_layers(options, expected):
    report = quantize(small_model("llama"), "w8", **options)
    assert [name.removeprefix("model.layers.") for name in report.swapped] == expected
    assert len(report.swapped) + len(report.skipped) == 15


def test_the_report_gives_the_bytes():
    report = quantize(nn.Sequential(nn.Linear(64, 10)), "w4")
    assert (report.bytes_before, report.bytes_after) == (2600, 320 + 80 + 40)
    assert "2,600 bytes before, 440 after" in str(report)


class Renamed(nn.Linear):
    pass


class Scaled(nn.Linear):
    factor = 2

    def forward(self, x):
        return super().forward(x) * self.factor


class Widened(nn.Linear):
    def forward(self, x):
        return super().forward(x).float()


class Adapted(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.extra = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.extra


def test_only_plain_subclasses_are_quantised_and_they_come_back():
    classes = [Renamed, FalconLinear, Scaled, Widened, Adapted, nn.Linear]
    model, x = nn.Sequential(*(cls(32, 32) for cls in classes)), torch.randn(3, 32)
    nn.utils.parametrizations.weight_norm(model[5])
    expected = model(x)
    assert list(quantize(model, "w8").swapped) == ["0", "1"]
    assert isinstance(model[1], FalconLinear) and 0 < error(model(x), expected) < 0.01
    assert torch.equal(pickle.loads(pickle.dumps(model[:5]))(x), model[:5](x))
    dequantize(model)
    assert [type(layer) for layer in model[:5]] == classes[:5]


def test_hooks_and_layers_with_two_names_survive():
    layer, x, seen = nn.Linear(32, 32), torch.randn(3, 32), []
    layer.register_forward_hook(lambda *call: seen.append(call[2]))
    model = nn.Sequential(layer, layer)
    quantize(model, "w8")
    assert torch.equal(model(x), seen[1]) and "1.qweight" in model.state_dict()


def test_a_weight_is_dequantised_only_when_its_values_are_used(monkeypatch):
    quantize(model := nn.Sequential(transformers.pytorch_utils.Conv1D(8, 32)), "w4")
    expected = pk.dequantize_weight(model[0].qweight, model[0].scale, "float32").T
    with monkeypatch.context() as patch:
        patch.delattr(pk, "dequantize_weight")
        assert (model[0].weight.dtype, model[0].weight.shape) == (torch.float32, (32, 8))
    x = torch.randn(3, 32, requires_grad=True)
    assert torch.equal(x @ model[0].weight, x @ expected.contiguous())
    pk.matmul(x, model[0].weight).sum().backward()
    assert error(x.grad[0], expected.sum(1)) < 1e-6
    for same in (copy.deepcopy(model[0].weight), pickle.loads(pickle.dumps(model[0].weight))):
        assert type(same) is torch.Tensor and torch.equal(same, expected)
    assert (model[0].weight.numpy() == expected.numpy()).all()


# GPT-OSS stores its experts transposed, with biases and a gate of its own.
@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_a_quantised_model_computes_what_its_dequantised_weights_do(name, scheme, device):
    model, inputs = small_model(name, device), batch("left", device)
    names, original = [x for x, _ in model.named_parameters()], logits(model)
    report = quantize(model, scheme)
    assert name == "llama" or "model.layers.1.mlp.experts" in report.swapped
    accelerate(accelerated := copy.deepcopy(model))
    steps, state = [training_step(x, inputs) for x in (model, accelerated)], model.state_dict()

    back = dequantize(model)
    assert back.bytes_after == report.bytes_before
    assert [x for x, _ in model.named_parameters()] == names
    assert not hasattr(model.config, "quantization_config")
    assert error(logits(model), original) < (0.1 if scheme == "w8" else 0.6)
    expected = training_step(model, inputs)
    for got in steps:
        assert max(error(x, expected[key]) for key, x in got.items()) < 1e-3
    back.undo()
    assert model.state_dict().keys() == state.keys()
    assert all(torch.equal(x, state[key]) for key, x in model.state_dict().items())


@pytest.mark.parametrize("how", [dequantize, transformers.PreTrainedModel.dequantize])
def test_a_loaded_model_becomes_an_ordinary_one(how, tmp_path):
    quantize(model := small_model("mixtral"), "w4")
    model.save_pretrained(tmp_path / "quantised")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "quantised")
    how(loaded)
    assert all(x.requires_grad for x in loaded.float().parameters())
    loaded.save_pretrained(tmp_path / "floats")
    assert "polykern" not in (tmp_path / "floats" / "config.json").read_text()
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert error(logits(again), logits(model)) < 1e-5


def test_quantised_experts_compile_whole(device):
    quantize(model := small_model("mixtral", device), "w4")
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 64, device=device, requires_grad=True)
    results = [f(x) for f in (block, torch.compile(block, fullgraph=True, backend="aot_eager"))]
    assert error(*results) < 1e-6
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results)) < 1e-5
