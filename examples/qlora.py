"""Trains a LoRA adapter on a model in int4, then saves, reloads and merges it."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import polykern.models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="where to save the adapter and the merged model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
parser.add_argument("--held-out", type=int, default=16, help="samples to measure the loss on")
options = parser.parse_args()
set_seed(0)
has_gpu = torch.cuda.is_available()
placing = {"device_map": "cuda", "dtype": "bfloat16"} if has_gpu else {"dtype": "float32"}


def samples(names: list[str]) -> torch.Tensor:
    """Of Python's language reference."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer("\n".join(topics[name] for name in names), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, options.length, options.length)
    return windows[torch.randperm(len(windows))]


def load_in_int4() -> Any:
    config = polykern.models.QuantizationConfig("w4")
    return AutoModelForCausalLM.from_pretrained(
        options.model, quantization_config=config, **placing
    )


@torch.no_grad()
def show(what: str, model: Any) -> None:
    tokens = held_out.to(model.device)
    print(f"held-out loss {model.eval()(tokens, labels=tokens).loss:.3f} {what}", flush=True)


# Many of the reference's topics repeat one another, and these repeat none.
apart = ["debugger", "formatstrings"]
held_out = samples(apart)[: options.held_out]
training = samples([name for name in sorted(topics) if name not in apart])

model = load_in_int4()
polykern.models.accelerate(model)
show("in int4", model)

model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
arguments = TrainingArguments(
    options.folder,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    save_strategy="no",
    use_cpu=not has_gpu,
    ddp_broadcast_buffers=False,  # Or every step would send the quantised weights.
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in training]
Trainer(model, arguments, train_dataset=data).train()
show("after training", model)

model.save_pretrained(options.folder / "adapter")
model = PeftModel.from_pretrained(load_in_int4(), options.folder / "adapter")
show("with the adapter reloaded", model)

model = model.merge_and_unload()
show("merged, in floats", model)

polykern.models.quantize(model, "w8")
model.save_pretrained(options.folder / "merged")
model = AutoModelForCausalLM.from_pretrained(options.folder / "merged", **placing)
show("merged, saved in int8 and loaded", model)
