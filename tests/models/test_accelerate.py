import copy
import inspect
import io
import re

import pytest
import torch
from torch import nn

import polykern as pk
from helpers.small_models import (
    ALL_ARCHITECTURES,
    ARCHITECTURES,
    HEADS,
    MORE_ARCHITECTURES,
    assert_same_step,
    batch,
    error,
    small_model,
    training_step,
)
from polykern.models import accelerate

everywhere = pytest.mark.parametrize("name", ARCHITECTURES)


@pytest.mark.parametrize(
    ("name", "padding"),
    [(name, padding) for name in ARCHITECTURES for padding in ("none", "left", "right", "holes")]
    + [(name, "none") for name in MORE_ARCHITECTURES],
)
def test_logits_and_gradients_stay(name, padding, device, calls):
    report = assert_same_step(small_model(name, device), batch(padding, device))
    assert set(calls) == set(ALL_ARCHITECTURES[name][1].split())
    reported = {x for swapped in report.swapped.values() for x in swapped.split(", ")}
    assert {"linear_cross_entropy", *calls} <= reported
    assert not report.skipped
    for options in calls.get("attention", []):
        assert ("mask" in options) == (padding == "holes")


@everywhere
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static", "beams"])
def test_greedy_text_stays(name, padding, cache, device):
    if (name, cache) == ("rwkv", "beams"):
        pytest.skip("transformers has no beam search for RWKV")
    model = small_model(name, device).eval()
    options = batch(padding, device) | {"max_new_tokens": 12, "do_sample": False}
    options |= {"num_beams": 2} if cache == "beams" else {}
    options |= {"cache_implementation": cache, "disable_compile": True} if cache == "static" else {}
    expected = model.generate(**options)
    if name == "rwkv":
        for row, real in enumerate(options["attention_mask"].bool()):
            alone = {x: options[x][row, real][None] for x in ("input_ids", "attention_mask")}
            expected[row, -12:] = model.generate(**options | alone)[0, -12:]
    accelerate(model)
    assert torch.equal(model.generate(**options), expected)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences_stay_apart_without_a_mask(name, device, calls):
    positions = torch.tensor([[*range(9), *range(12)], [*range(21)], [0, *range(20)]])
    inputs = {"input_ids": batch("none", device)["input_ids"], "position_ids": positions.to(device)}
    assert_same_step(small_model(name, device), inputs)
    assert calls["attention"][0]["cu_seqlens_q"].tolist() == [0, 9, 21, 42, 43, 63]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"n_head": 4, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}),
        ("gemma2", HEADS | {"head_dim": 16, "attn_logit_softcapping": 0.1, "sliding_window": 5}),
        ("gpt_oss", HEADS | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_eager_models_get_attention(name, options, device, calls):
    model = small_model(name, device, options, attn_implementation="eager")
    report = assert_same_step(model, batch("right", device))
    assert "attention" in calls and not report.skipped


@everywhere
@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_half_precision_is_as_near_to_float32_as_before(name, how, device):
    model, inputs = small_model(name, device), batch("left", device)
    exact = training_step(model, inputs)["logits"]
    if how == "bfloat16":
        model.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        before = training_step(model, inputs)["logits"]
        accelerate(model)
        after = training_step(model, inputs)["logits"]
    # A median, since rounding can send a token to another expert.
    misses = [(x - exact).norm(dim=-1).median() for x in (before, after)]
    assert misses[1] < 1.5 * misses[0]


@everywhere
def test_checkpointing_gives_the_same_gradients(name, device):
    model = small_model(name, device)
    model.gradient_checkpointing_enable()
    assert_same_step(model, batch("left", device))


@everywhere
def test_undo_and_other_models_are_untouched(name, calls):
    model, other, inputs = small_model(name), small_model(name), batch()
    keys, expected = list(model.state_dict()), model(**inputs).logits
    report = accelerate(model)
    assert list(model.state_dict()) == keys
    assert "polykern" not in model.config.to_json_string()
    again = accelerate(model)
    assert not again.swapped and again.skipped.keys() == report.swapped.keys()
    other(**inputs)
    report.undo()
    report.undo()
    assert torch.equal(model(**inputs).logits, expected)
    assert not calls


@pytest.mark.parametrize("name", ["rwkv", "kimi_linear", "llama"])
def test_copies_and_pickles_stay_accelerated(name, calls):
    model, file = small_model(name), io.BytesIO()
    accelerate(model)
    torch.save(model, file)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        calls.clear()
        other(**batch())
        assert set(calls) == set(ARCHITECTURES[name][1].split())


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text", "kimi_linear", "rwkv"])
def test_a_compiled_model_runs_our_operators(name):
    torch.compiler.reset()
    options, operators = ARCHITECTURES[name]
    model, inputs, graphs = small_model(name, options=options), batch("left"), []
    expected = training_step(model, inputs)
    accelerate(model)
    model.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    assert error(training_step(model, inputs)["logits"], expected["logits"]) < 1e-5
    assert all(re.search(rf"polykern\.\w*{x}", graphs[0]) for x in operators.split())


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_batch_norm_layers_follow_torchs(options, device, calls):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.BatchNorm2d(6, **options), nn.Flatten(2), nn.BatchNorm1d(6)).to(
        device
    )
    ours = copy.deepcopy(theirs)
    assert list(accelerate(ours).swapped) == ["0", "2"]
    for training in (True, True, False):
        x = torch.randn(4, 6, 5, 5, device=device) + 2
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(calls["batch_norm"]) == 6


def test_what_is_left_has_a_reason():
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    report = accelerate(nn.Sequential(Fused(3), nn.LazyBatchNorm1d(), nn.BatchNorm1d(3)))
    assert str(report).splitlines() == [
        "swapped 2: batch_norm",
        "skipped 0: batch_norm: Fused has a forward of its own",
        "skipped 1: batch_norm: it is lazy, so run the model once first",
    ]
    wide = accelerate(small_model("llama", options=HEADS | {"head_dim": 320}))
    assert set(wide.skipped.values()) == {"attention: its heads have over 256 channels"}
    with pytest.raises(TypeError, match=r"accelerate: model must be a torch\.nn\.Module, got str"):
        accelerate("llama")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text", "kimi_linear"])
def test_what_spans_several_modules_is_fused(name, device, calls):
    assert_same_step(small_model(name, device), batch("none", device))
    assert sum(options["residual"] is not None for options in calls["rms_norm"]) == 2
    assert all("norm_weights" in options for options in calls.get("rope", []))
    assert all(options["gate"] == "softplus" for options in calls.get("kda", []))


def test_grouped_heads_are_not_copied(monkeypatch):
    model, shapes, kda = small_model("qwen3_5_text"), [], pk.kda
    accelerate(model)
    monkeypatch.setattr(pk, "kda", lambda *x, **y: shapes.append(x[0].shape) or kda(*x, **y))
    model(**batch())
    assert shapes == [(3, 21, 2, 16)]


@pytest.mark.parametrize("name", ["qwen3", "kimi_linear"])
def test_a_hook_on_any_module_still_acts(name):
    model = small_model(name)
    for path, module in model.named_modules():
        if re.search(r"(norm|act_fn|_proj|forget_gate|lm_head)$", path):
            module.register_forward_hook(lambda module, inputs, y: 1.1 * y)
    assert_same_step(model, batch())


def test_a_rewritten_forward_can_be_read():
    accelerate(model := small_model("qwen3"))
    assert "polykern_add_and_normalise(" in inspect.getsource(model.model.layers[0].forward)
