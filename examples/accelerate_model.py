"""Accelerates a pretrained language model, and shows that its text stays the same."""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import polykern.models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
name = parser.parse_args().model

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("Gravity is", return_tensors="pt").to(device)


def continuation() -> str:
    return str(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))


print("before:", repr(continuation()))
print(polykern.models.accelerate(model))
print("after:", repr(continuation()))
