"""The loss is fused with the output layer, and nothing that a user can see changes."""

import copy
import io

import pytest
import torch
from peft import LoraConfig, get_peft_model

from helpers.small_models import ALL_ARCHITECTURES, batch, error, small_model
from polykern.models import accelerate


def labelled(device="cpu"):
    ids = batch("none", device)["input_ids"]
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100), "use_cache": False}


def step(model, inputs, loss_of=lambda outputs: outputs.loss):
    model.zero_grad()
    outputs = model(**inputs)
    (loss := loss_of(outputs)).backward()
    grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return loss.detach(), outputs.logits, torch.cat(grads)


def assert_unchanged(model, inputs, *how, tolerance=1e-4):
    expected = step(model, inputs, *how)
    accelerate(model)
    for got, values in zip(step(model, inputs, *how), expected, strict=True):
        assert got.dtype == values.dtype and error(got, values) < tolerance


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),
        ("granite", {}),
        ("cohere", {}),
        ("rwkv", {}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_losses_logits_and_gradients_stay(name, options, device, calls):
    model = small_model(name, device, ALL_ARCHITECTURES[name][0] | options)
    assert_unchanged(model, labelled(device))
    assert len(calls["linear_cross_entropy"]) == 1 and "cross_entropy" not in calls


@pytest.mark.parametrize("keyword", ["num_items_in_batch", "shift_labels", "ignore_index"])
def test_the_loss_functions_keywords_hold(keyword, device, calls):
    inputs = labelled(device)
    extra = {
        "num_items_in_batch": {keyword: torch.tensor(100)},
        "shift_labels": {keyword: inputs["labels"].flip(1)},
        "ignore_index": {keyword: 40, "labels": inputs["input_ids"].clamp(40)},
    }
    assert_unchanged(small_model("llama", device), inputs | extra[keyword])
    assert "linear_cross_entropy" in calls


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("share", [0, 1])
def test_gradients_pass_through_the_logits_too(name, share, device):
    def loss_of(outputs):
        outputs.logits[:, :2] *= 3
        return share * outputs.loss + outputs.logits[:, 1:].square().mean()

    model = small_model(name, device)
    model.register_forward_hook(lambda _, __, y: y.__setitem__("logits", y.logits.clone()))
    assert_unchanged(model, labelled(device), loss_of)


def test_autocast(device, calls):
    with torch.autocast(device, torch.bfloat16):
        assert_unchanged(small_model("qwen3", device), labelled(device), tolerance=3e-2)
    assert "linear_cross_entropy" in calls


def test_a_compiled_model(device):
    torch.compiler.reset()
    model, inputs = small_model("gemma2", device), labelled(device)
    expected = step(model, inputs)
    accelerate(model)
    model.compile(backend="aot_eager", fullgraph=True)
    assert max(map(error, step(model, inputs), expected)) < 1e-4


@pytest.mark.parametrize("how", ["hook", "adapter"])
def test_what_is_attached_to_the_output_layer_acts(how, calls):
    model = small_model("llama")
    if how == "hook":
        model.lm_head.register_forward_hook(lambda module, inputs, y: 2 * y)
    else:
        config = LoraConfig(target_modules=["lm_head", "down_proj"], init_lora_weights=False)
        model = get_peft_model(model, config)
    assert_unchanged(model, labelled())
    assert "cross_entropy" in calls and "linear_cross_entropy" not in calls


def test_logits_serve_as_any_tensor_does():
    model = small_model("llama")
    expected = model(**labelled()).logits.detach()
    accelerate(model)

    def saved(x):
        torch.save(x, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    uses = [
        saved,
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: torch.cat([x, x])[:3],
        lambda x: x.data,
        lambda x: x.double().view(-1).view(x.shape),
    ]
    for use in uses:
        assert error(use(model(**labelled()).logits), expected) < 1e-5
    assert repr(model(**labelled()).logits).startswith("tensor([[[")


@pytest.mark.parametrize("how", ["optimiser", "data", "cast"])
def test_logits_raise_once_the_weights_have_changed(how):
    accelerate(model := small_model("llama"))
    early, late = (model(**labelled()) for _ in range(2))
    kept = early.logits.detach()
    late.loss.backward()
    if how == "optimiser":
        torch.optim.AdamW(model.parameters(), fused=True).step()
    elif how == "data":
        model.lm_head.weight.data[7] = 0
    else:
        model.bfloat16()
    assert torch.equal(early.logits, kept)
    with pytest.raises(RuntimeError, match="have changed since"):
        late.logits.argmax(-1)


def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_zero(device):
    accelerate(model := small_model("llama", device))
    inputs = labelled(device)
    loss, _, grads = step(model, inputs | {"labels": torch.full_like(inputs["labels"], -100)})
    assert loss.isnan() and not grads.any()


def test_another_loss_function_is_obeyed():
    model = small_model("llama")
    report = accelerate(model)
    model.loss_function = lambda logits, **_: logits.square().mean()
    outputs = model(**labelled())
    assert torch.equal(outputs.loss, outputs.logits.square().mean())
    assert "loss function" in report.skipped[""]
