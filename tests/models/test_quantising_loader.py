"""`from_pretrained` with a `QuantizationConfig`."""

import copy
import pickle

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from helpers.small_models import batch, error, small_model
from polykern.models import QuantizationConfig, accelerate, dequantize, quantize

OFFLOADED = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
OFFLOADED |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}


def logits(model):
    return model.eval()(batch()["input_ids"]).logits


def load(folder, *scheme, auto=AutoModelForCausalLM, choice=(), **options):
    config = {"quantization_config": QuantizationConfig(*scheme, **dict(choice))} if scheme else {}
    return auto.from_pretrained(folder, **config, **options)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss", "kimi_linear", "rwkv"])
@pytest.mark.parametrize(("scheme", "dtype"), [("w4", "bfloat16"), ("a8w8", "float32")])
def test_it_gives_what_quantize_does_and_can_be_saved(name, scheme, dtype, tmp_path):
    small_model(name).save_pretrained(tmp_path / "floats")
    quantize(expected := load(tmp_path / "floats", dtype=dtype), scheme)
    model, faults = load(tmp_path / "floats", scheme, dtype=dtype, output_loading_info=True)
    assert not any(faults.values())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    assert dict(model.config.quantization_config) == dict(expected.config.quantization_config)
    model.save_pretrained(tmp_path / "quantised")
    for same in (load(tmp_path / "quantised"), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(same), logits(model))


def test_no_more_than_one_float_weight_exists_at_a_time(tmp_path, monkeypatch):
    from polykern.models._hugging_face import quantizer

    rounding, weights, most = quantizer.round_weight, [], []

    def watching(weight, *options):
        weights.append(torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()))
        most.append(sum(not x.expired() for x in weights))
        return rounding(weight, *options)

    monkeypatch.setattr(quantizer, "round_weight", watching)
    small_model("mixtral").save_pretrained(tmp_path)
    load(tmp_path, "w4", dtype="bfloat16")
    assert len(most) == 12 and max(most) == 1


def test_patterns_and_tied_weights_are_respected(tmp_path):
    config = copy.deepcopy(small_model("llama").config)
    config.tie_word_embeddings = True
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = load(tmp_path, "w8", choice={"include": ["lm_head", "q_proj"], "exclude": "layers.0"})
    assert list(model.config.quantization_config.layers) == ["model.layers.1.self_attn.q_proj"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    body = load(tmp_path, "w8", auto=AutoModel, choice={"group_size": 32})
    assert body.layers[0].mlp.up_proj.scale.shape == (96, 2)


@pytest.mark.parametrize("left", ["q_proj", "v_proj"])
def test_a_part_of_a_fused_projection_can_be_left_in_floats(left, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 96}
    expected = AutoModel.from_config(
        AutoConfig.for_model("nomic_bert", num_hidden_layers=1, **sizes)
    )
    expected.eval().save_pretrained(tmp_path / "floats")
    quantize(expected, "w8", exclude=left)
    model = load(tmp_path / "floats", "w8", auto=AutoModel, choice={"exclude": left})
    for number, saved in enumerate((model, expected)):
        saved.save_pretrained(tmp_path / str(number))
        again = load(tmp_path / str(number), auto=AutoModel)
        assert torch.equal(again(**batch())[0], expected(**batch())[0])


def test_a_new_head_stays_in_floats(tmp_path):
    classify = AutoModelForSequenceClassification
    small_model("llama").save_pretrained(tmp_path / "no head")
    model = load(tmp_path / "no head", "w8", auto=classify, num_labels=5)
    assert model.score.weight.requires_grad and 0.05 < model.score.weight.std() < 0.2

    load(tmp_path / "no head", auto=classify, num_labels=5).save_pretrained(tmp_path / "five")
    with pytest.raises(RuntimeError, match="mismatched"):
        load(tmp_path / "five", "w8", auto=classify, num_labels=3)
    model = load(tmp_path / "five", "w8", auto=classify, num_labels=3, ignore_mismatched_sizes=True)
    assert model.score.weight.requires_grad and logits(model).shape == (3, 3)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_offloaded_layers_stay_on_the_disk(name, is_quantised, tmp_path):
    pytest.importorskip("accelerate")
    small_model(name).save_pretrained(tmp_path / "saved")
    expected = load(tmp_path / "saved", "w4")
    if is_quantised:
        expected.save_pretrained(tmp_path / "saved")
    scheme = [] if is_quantised else ["w4"]
    model = load(
        tmp_path / "saved", *scheme, device_map=OFFLOADED, offload_folder=tmp_path / "disk"
    )
    assert torch.equal(logits(model), logits(expected))
    assert all(x.is_meta for x in model.model.layers[1].state_dict().values())
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(expected))
    accelerate(model)
    assert error(logits(model), logits(expected)) < 1e-4
    with pytest.raises(ValueError, match="dequantize: model must not be offloaded"):
        dequantize(model)


def test_a_device_map_counts_the_quantised_bytes(tmp_path):
    pytest.importorskip("accelerate")
    small_model(
        "llama", options={"num_hidden_layers": 8, "num_attention_heads": 4}
    ).save_pretrained(tmp_path)
    options = {"device_map": "auto", "max_memory": {"cpu": 400_000}, "offload_folder": tmp_path}
    offloaded = load(tmp_path, **options)
    assert "it is offloaded, so quantise it while loading" in str(quantize(offloaded, "w4"))
    assert not any(x.is_meta for x in load(tmp_path, "w4", **options).state_dict().values())


def test_a_checkpoint_that_is_quantised_already_says_that_it_stays_so(tmp_path):
    quantize(model := small_model("llama"), "w8")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert torch.equal(logits(load(tmp_path, "w4")), logits(model))


def test_wrong_configurations_say_why(tmp_path):
    with pytest.raises(ValueError, match="QuantizationConfig: scheme must be one of"):
        QuantizationConfig("nf4")
    small_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="QuantizationConfig: exclude must match modules"):
        load(tmp_path, "w4", choice={"exclude": "vision"})
    with pytest.raises(TypeError, match="quantization_config must be a polykern"):
        load(tmp_path, quantization_config=load(tmp_path, "w4").config.quantization_config)
