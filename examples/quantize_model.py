"""Quantises a pretrained language model, saves it as safetensors, and generates from the copy."""

from __future__ import annotations

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import polykern.models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="where to save it")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--scheme", choices=["a8w8", "w8", "w4"], default="w8")
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model)
print(polykern.models.quantize(model, options.scheme))
model.save_pretrained(options.folder)
size = sum(file.stat().st_size for file in options.folder.glob("*.safetensors"))
print(f"saved {size / 1e6:.0f} MB")

loaded = AutoModelForCausalLM.from_pretrained(options.folder)
tokenizer = AutoTokenizer.from_pretrained(options.model)
prompt = tokenizer("Gravity is", return_tensors="pt")
print(tokenizer.decode(loaded.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
