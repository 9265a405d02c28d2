"""`python -m benchmarks.perplexity`: what each quantisation scheme costs a real model."""

from __future__ import annotations

import inspect
import math
import time
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import polykern.models
from benchmarks.workload import Tensor

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_WINDOW = 512
# Their docstrings are the calibration text, none of which is in the language reference.
_LIBRARIES = ["argparse", "csv", "difflib", "heapq", "json", "logging", "pickle", "random"]
_LIBRARIES += ["shutil", "smtplib", "statistics", "subprocess", "tarfile", "textwrap", "threading"]

# The scheme, the group size, and whether it is calibrated.
SCHEMES: dict[str, tuple[str, int | None, bool] | None] = {
    "float32": None,
    '`"w8"`': ("w8", None, False),
    '`"a8w8"`': ("a8w8", None, False),
    '`"w4"`': ("w4", None, False),
    '`"w4"`, groups of 64': ("w4", 64, False),
    '`"w4"`, calibrated': ("w4", None, True),
    '`"w4"`, groups of 64, calibrated': ("w4", 64, True),
}


def _windows(text: str) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens.unfold(0, _WINDOW, _WINDOW)[:, None]


def calibration(count: int) -> list[Tensor]:
    docstrings = []
    for module in map(import_module, _LIBRARIES):
        parts = [module, *filter(callable, (getattr(module, name) for name in module.__all__))]
        docstrings += [inspect.cleandoc(x.__doc__) for x in parts if x.__doc__]
    windows = _windows("\n\n".join(docstrings))
    return list(windows[:: len(windows) // count][:count])


@torch.no_grad()
def perplexity(model: Any, windows: int = 32) -> float:
    """On the start of Python's language reference."""
    pieces = _windows("\n".join(topics[name] for name in sorted(topics)))[:windows]
    return math.exp(sum(model(piece, labels=piece).loss.item() for piece in pieces) / len(pieces))


def quantized(name: str, samples: int = 16) -> tuple[Any, float]:
    """With the seconds that `quantize` took."""
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    if not (options := SCHEMES[name]):
        return model, 0
    scheme, group_size, is_calibrated = options
    batches, start = calibration(samples) if is_calibrated else None, time.perf_counter()
    polykern.models.quantize(model, scheme, group_size=group_size, calibration=batches)
    return model, time.perf_counter() - start


if __name__ == "__main__":
    for name in SCHEMES:
        model, seconds = quantized(name)
        megabytes = sum(x.nbytes for x in model.model.layers.state_dict().values()) / 1e6
        print(f"| {name} | {perplexity(model):.2f} | {megabytes:.0f} | {seconds:.1f} |", flush=True)
