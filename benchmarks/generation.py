"""Milliseconds a token through `model.generate`, for Qwen3-8B's shape after a prompt of 1,024."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch

from polykern.models import accelerate, quantize

_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_PROMPT, _SHORT, _LONG = 1024, 8, 32


def _seconds(model: Any, prompt: torch.Tensor, count: int) -> float:
    start = time.perf_counter()
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False).cpu()
    return time.perf_counter() - start


def _row(name: str, model: Any, rate: float) -> str:
    """The difference between a long text and a short one leaves the prompt out."""
    cells, firsts = [], []
    for rows in (1, 16):
        prompt = torch.randint(1, 9999, (rows, _PROMPT), device="cuda")
        _seconds(model, prompt, 2)
        first = _seconds(model, prompt, _SHORT)
        short, long = (min(_seconds(model, prompt, n) for _ in range(2)) for n in (_SHORT, _LONG))
        cells.append(f"{(long - short) / (_LONG - _SHORT) * 1e3:.2f}")
        firsts.append(first - short)
    read = sum(x.nbytes for key, x in model.state_dict().items() if "embed" not in key)
    return f"| {name} | {' | '.join(cells)} | {read / rate * 1e3:.2f} | {max(firsts):.2f} s |"


def rows(rate: float) -> Iterator[str]:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("qwen3", **_SHAPE, eos_token_id=None, pad_token_id=0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    yield "| Model | 1 row | 16 rows | Floor | The first call adds |"
    yield "|---|---|---|---|---|"
    yield _row("transformers", model, rate)
    accelerate(model)
    yield _row("`accelerate`", model, rate)
    for scheme in ("w8", "w4"):
        report = quantize(model, scheme)
        yield _row(f'`accelerate` and `"{scheme}"`', model, rate)
        report.undo()
