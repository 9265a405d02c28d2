"""Whole training steps of transformers' models, before and after `accelerate`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.workload import kimi_linear_without_fla

_TURNS = 3
# A step this long is timed once.
_LONG_SECONDS = 12


@dataclass(frozen=True)
class _Model:
    name: str
    model_type: str
    rows: int
    length: int
    config: dict[str, Any]


def _models(device: str) -> list[_Model]:
    """The CPU's have half the width, fewer layers and fewer tokens. RWKV-4 169M keeps its size."""
    width, layers, rows, length = (2048, 8, 4, 4096) if device == "cuda" else (1024, 2, 1, 1024)
    heads = width // 128
    common = {
        "vocab_size": 8 * width,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    experts = common | {"num_experts_per_tok": 4, "moe_intermediate_size": width // 4}
    kimi = experts | {
        "num_local_experts": 32,
        "num_key_value_heads": heads,
        "linear_num_heads": heads,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }
    rwkv = {"hidden_size": 768, "num_hidden_layers": 12, "vocab_size": 50277}
    return [
        _Model("RWKV-4", "rwkv", 2 * rows, length // 4, rwkv),
        _Model("Llama", "llama", rows, length, common),
        _Model("Qwen3 MoE", "qwen3_moe", rows, length, experts | {"num_experts": 32}),
        _Model("Kimi Linear", "kimi_linear", 1, length // 2, kimi),
    ]


def rows(device: str, only: str) -> Iterator[str]:
    yield "| Model | Tokens | Before, ms | After, ms | Speed-up | Peak before, MB | After, MB |"
    yield "|---|---|---|---|---|---|---|"
    for model in _models(device):
        if only in f"training step {model.name}":
            yield _row(model, device)


def _row(spec: _Model, device: str) -> str:
    from transformers import AutoConfig, AutoModelForCausalLM

    from polykern.models import accelerate

    kimi_linear_without_fla()
    torch.manual_seed(0)
    config = AutoConfig.for_model(spec.model_type, **spec.config)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
        tokens = torch.randint(config.vocab_size, (spec.rows, spec.length))
    model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    # With a rate of 0, every step has the same loss, and the same tokens go to each expert.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> tuple[float, float, float]:
        """The loss, the seconds and the peak bytes."""
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # Waits for all the work.
        seconds = time.perf_counter() - start
        return value, seconds, torch.cuda.max_memory_allocated() if device == "cuda" else 0

    before: list[tuple[float, float, float]] = []
    after = []
    for _ in range(1 + _TURNS):
        report = accelerate(model)
        after.append(step())
        report.undo()
        if not before or before[0][1] < _LONG_SECONDS:
            before.append(step())
    if report.skipped or abs(after[0][0] / before[0][0] - 1) > 1e-2:
        raise AssertionError(
            f"{spec.name}: a loss of {before[0][0]} became {after[0][0]}. {report}"
        )

    times = [statistics.median(x[1] for x in steps[-_TURNS:]) for steps in (before, after)]
    peaks = [f"{x[-1][2] / 1e6:,.0f}" if x[-1][2] else "" for x in (before, after)]
    size = sum(x.numel() for x in model.parameters())
    return (
        f"| {spec.name} {size / 1e6:,.0f}M | {spec.rows}×{spec.length} | {times[0] * 1e3:,.0f} | "
        f"**{times[1] * 1e3:,.0f}** | {times[0] / times[1]:.2f}× | {peaks[0]} | {peaks[1]} |"
    )
