"""Whole training steps of published models, with each stack in a process of its own.

`python -m benchmarks.steps DEVICE STACK MODEL...` prints one stack's figures.
"""

from __future__ import annotations

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.stacks import STACKS

_HYBRID = ["linear_attention"] * 3 + ["full_attention"]
_QWEN3 = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
_SMOL = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "model_type": "llama",
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_RWKV = {"model_type": "rwkv", "hidden_size": 768, "num_hidden_layers": 12}
_NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
# transformers' default sizes are those of Qwen3.5-9B and Kimi-Linear-48B-A3B.
_MODELS: dict[str, dict[str, dict[str, Any]]] = {
    "cuda": {
        "Qwen3-1.7B": {
            **_QWEN3,
            "model_type": "qwen3",
            "num_hidden_layers": 28,
            "intermediate_size": 6144,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "tie_word_embeddings": True,
        },
        "Qwen3-30B-A3B, 8 layers": {
            **_QWEN3,
            "model_type": "qwen3_moe",
            "num_hidden_layers": 8,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
        },
        "Qwen3.5-9B, 8 layers": {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 8,
            "layer_types": 2 * _HYBRID,
        },
        "Kimi Linear 48B, 4 layers": {
            "model_type": "kimi_linear",
            "num_hidden_layers": 4,
            "layer_types": _HYBRID,
        },
    },
    "cpu": {
        "SmolLM2-135M": _SMOL,
        "SmolLM2-135M, bfloat16": _SMOL | {"dtype": "bfloat16"},
        "RWKV-4 169M": _RWKV,
        "RWKV-4 169M, bfloat16": _RWKV | {"dtype": "bfloat16"},
    },
}
_TOKENS = {"cuda": (2, 4096), "cpu": (2, 256)}


def rows(device: str, only: str) -> Iterator[str]:
    stacks = list(STACKS)[: None if device == "cuda" else 2]
    names = [name for name in _MODELS[device] if only in f"training step {name}"]
    figures = []
    for stack in stacks if names else ():
        command = [sys.executable, "-m", "benchmarks.steps", device, stack, *names]
        lines = subprocess.run(
            command, stdout=subprocess.PIPE, check=True, text=True
        ).stdout.splitlines()
        figures.append([json.loads(line) for line in lines[-len(names) :]])
    yield from table(stacks, names, figures)


def table(stacks: list[str], names: list[str], figures: list[list[Any]]) -> Iterator[str]:
    """`figures` has what `_measure` gave, for each stack and then each model. Ours comes first."""
    yield f"| Model | {' | '.join(stacks)} |"
    yield "|---" * (1 + len(stacks)) + "|"
    for name, (ours, *others) in zip(names, zip(*figures, strict=True), strict=True):
        for theirs in others:
            if isinstance(theirs, dict) and not abs(ours["loss"] / theirs["loss"] - 1) < 1e-2:
                raise AssertionError(f"{name}: a loss of {theirs['loss']} became {ours['loss']}")
        yield f"| {name} | **{_cell(ours)}** | {' | '.join(map(_cell, others))} |"


def _cell(figures: dict[str, float] | str) -> str:
    if isinstance(figures, str):
        return figures
    memory = f"{figures['bytes'] / 1e9:.1f} GB, " if "bytes" in figures else ""
    return f"{figures['seconds'] * 1e3:,.0f} ({memory}{figures['first']:.1f} s)"


def _measure(device: str, stack: str, name: str) -> dict[str, float]:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_MODELS[device][name], **_NO_TOKENS)
    with torch.device(device):
        dtype = torch.bfloat16 if device == "cuda" else config.dtype or torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        tokens = torch.randint(config.vocab_size, _TOKENS[device])
    loss_of, times = STACKS[stack](model), []
    for _ in range(6):
        model.zero_grad()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        (loss := loss_of(tokens)).backward()
        value = loss.item()  # Waits for all the work.
        times.append(time.perf_counter() - start)
    figures = {"loss": value, "first": times[0], "seconds": statistics.median(times[1:])}
    if device == "cuda":
        figures["bytes"] = torch.cuda.max_memory_allocated() - 2 * sum(
            x.nbytes for x in model.parameters()
        )
    return figures


def main(device: str, stack: str, *names: str) -> None:
    if "fla" not in stack:  # transformers would use it.
        sys.modules["fla"] = None  # type: ignore[assignment]
    for name in names or _MODELS[device]:
        try:
            figures: object = _measure(device, stack, name)
        except torch.OutOfMemoryError:
            figures = "out of memory"
        except ImportError as error:
            figures = f"needs {error.name}"
        print(json.dumps(figures), flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
