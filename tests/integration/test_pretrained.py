import copy
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from transformers.models.llama import modeling_llama

import polykern as pk
from helpers.common import run_python, run_script
from polykern.models._logits import Logits

MODEL = "HuggingFaceTB/SmolLM2-135M"
EXAMPLES = Path(__file__).parents[2] / "examples"


@torch.no_grad()
def test_smollm2_gives_the_same_logits_after_accelerate():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    texts = [topics["assignment"][:1200], topics["while"][:300]]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    real = tokens.attention_mask.bool()
    expected = model(**tokens).logits[real]
    report = pk.models.accelerate(model)
    assert list(report.swapped.values()).count("rope, attention") == model.config.num_hidden_layers
    assert not report.skipped
    logits = model(**tokens).logits[real]
    assert (logits - expected).norm() / expected.norm() < 1e-5
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))


@torch.no_grad()
def test_resnet_50_gives_the_same_logits_after_accelerate():
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 7, 7), size=224, mode="bicubic")
    ours = copy.deepcopy(model)
    assert list(pk.models.accelerate(ours).swapped.values()) == ["batch_norm"] * 53
    for training in (False, True):
        logits, expected = (x.train(training)(images).logits for x in (ours, model))
        assert (logits - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize("adapters", [False, True], ids=["in full", "with LoRA"])
def test_trainer_follows_the_same_loss_curve(adapters, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    texts = [topics["assignment"][300 * i :][: 60 + 25 * (i % 5)] for i in range(16)]
    settings = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=adapters,
        learning_rate=1e-3 if adapters else 1e-4,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )

    def curve(change):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        torch.manual_seed(0)
        if adapters:
            model = get_peft_model(
                model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
            )
        change(model)
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, settings, collator, [tokenizer(text) for text in texts])
        trainer.train()
        return [(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x]

    expected = curve(lambda model: None)
    monkeypatch.setattr(Logits, "computed", lambda _: pytest.fail("the logits were computed"))
    monkeypatch.setattr(pk, "cross_entropy", lambda *_, **__: pytest.fail("it was not fused"))
    assert len(expected) == 4
    torch.testing.assert_close(curve(pk.models.accelerate), expected, rtol=1e-3, atol=0)


def test_the_examples(tmp_path):
    printed = run_python(EXAMPLES / "accelerate_model.py").stdout
    before, after = re.findall(r"^(?:before|after): (.*)", printed, re.MULTILINE)
    assert before == after and "rope, attention" in printed
    printed = run_python(EXAMPLES / "quantize_model.py", tmp_path).stdout
    assert int(re.search(r"saved (\d+) MB", printed)[1]) < 170
    # The model's logits for the two articles are equal in bfloat16.
    assert re.search("Gravity is (a|the) force", printed)


@torch.no_grad()
def test_smollm2_generates_the_same_text_with_our_attention(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:400], return_tensors="pt")
    options = {**tokens, "max_new_tokens": 20, "do_sample": False}
    expected, caches = model.generate(**options), {}

    def attend(module, q, k, v, mask, scaling, **_):
        """Of the model's own cache, only the new tokens are read."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if module not in caches:
            caches[module] = torch.zeros(2, 1, expected.shape[1], *k.shape[2:])
            caches[module][:, :, : k.shape[1]] = torch.stack([k, v])
            return pk.attention(q, k, v, causal=True, scale=scaling), None
        before, new = torch.tensor([k.shape[1] - 1]), {"k": k[:, -1:], "v": v[:, -1:]}
        return pk.attention_decode(q, *caches[module], before, **new, scale=scaling), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    assert torch.equal(model.generate(**options), expected)
    assert len(caches) == model.config.num_hidden_layers


def test_quantising_costs_smollm2_little_perplexity():
    script = """
        from benchmarks.perplexity import perplexity, quantized
        names = ["float32", '`"w8"`', '`"w4"`', '`"w4"`, calibrated']
        print(*(perplexity(quantized(name, samples=4)[0], 4) for name in names))
    """
    floats, int8, int4, calibrated = map(float, run_script(script).split())
    assert abs(int8 / floats - 1) < 0.01 and int4 / floats < 1.3 and calibrated / floats < 1.18


def test_the_qlora_example_keeps_its_gain(tmp_path):
    options = ["--steps", "6", "--length", "64", "--held-out", "4"]
    printed = run_python(EXAMPLES / "qlora.py", tmp_path, *options).stdout
    before, trained, *later = map(float, re.findall(r"held-out loss (\S+)", printed))
    assert trained < before - 0.1
    assert len(later) == 3 and max(abs(loss - trained) for loss in later) < 0.03
