"""The attention of published models, as `accelerate` calls ours and as transformers calls sdpa."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

import polykern as pk
from benchmarks.workload import Setup, Tensor, Workload, array, require_close


class _Layer(NamedTuple):
    rows: int
    length: int
    heads: int
    key_heads: int
    size: int
    options: str
    value_size: int | None = None

    def __str__(self) -> str:
        sizes = f"{self.size}/{self.value_size}" if self.value_size else self.size
        shape = f"{self.rows}×{self.length}, {self.heads}/{self.key_heads} heads of {sizes}"
        return ", ".join([shape, *self.options.split()])


def _setup(layer: _Layer, device: str) -> Setup:
    options = layer.options.split()
    dtype = torch.float32 if "float32" in options else torch.bfloat16

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    rows, length = layer.rows, layer.length
    q, k = (leaf(rows, length, heads, layer.size) for heads in (layer.heads, layer.key_heads))
    v = leaf(rows, length, layer.key_heads, layer.value_size or layer.size)
    steps, mask = torch.arange(length, device=device), None
    given: dict[str, Any] = {"causal": "causal" in options}
    if "window" in options:
        given["window"] = (1023, 0)
        mask = (steps[:, None] >= steps) & (steps[:, None] - steps < 1024)
    if "padded" in options:
        ends = torch.randint(length // 2, length, (rows, 1), device=device)
        given["valid"] = torch.cat([ends * 0, ends], 1)
        mask = (steps < ends)[:, None, None].expand(-1, -1, length, -1).contiguous()
    if "bias" in options:
        mask = given["mask"] = leaf(1, layer.heads, length, length)
    dropout = 0.1 * ("dropout" in options)

    def theirs(dropout: float) -> Tensor:
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        causal = given["causal"] and mask is None
        out = scaled_dot_product_attention(*heads_first, mask, dropout, causal, enable_gqa=True)
        return out.transpose(1, 2)

    def check() -> None:
        require_close("out", pk.attention(q, k, v, **given)[-1], array(theirs(0.0)[-1]), dtype)

    moved = q.nbytes + k.nbytes + v.nbytes * (1 + layer.heads // layer.key_heads)
    return Setup(
        partial(pk.attention, q, k, v, **given, dropout=dropout),
        check,
        {"sdpa": lambda: partial(theirs, dropout)},
        [moved, 3 * moved],
        [q, k, v, *[mask] * ("bias" in options)],
    )


_LAYERS = {
    "Llama 3": _Layer(2, 4096, 32, 8, 128, "causal"),
    "SmolLM2": _Layer(16, 2048, 9, 3, 64, "causal"),
    "Phi-2": _Layer(4, 2048, 32, 32, 80, "causal"),
    "Phi-3": _Layer(2, 4096, 32, 32, 96, "causal"),
    "DeepSeek-V3": _Layer(1, 4096, 128, 128, 192, "causal", 128),
    "GLM-4.7": _Layer(2, 4096, 20, 20, 256, "causal"),
    "Gemma 3": _Layer(2, 4096, 16, 8, 256, "causal window"),
    "GPT-2": _Layer(32, 1024, 12, 12, 64, "causal dropout"),
    "OPT": _Layer(8, 1024, 12, 12, 64, "causal float32"),
    "BERT": _Layer(64, 512, 12, 12, 64, "padded dropout"),
    "MiniLM": _Layer(256, 128, 12, 12, 32, "padded"),
    "Whisper": _Layer(8, 1500, 20, 20, 64, ""),
    "ViT": _Layer(256, 197, 12, 12, 64, ""),
    "T5": _Layer(32, 512, 12, 12, 64, "bias dropout"),
    "BEiT": _Layer(128, 197, 12, 12, 64, "bias"),
    "Swin": _Layer(2048, 49, 6, 6, 32, "bias"),
}

WORKLOADS = [
    Workload(f"{name}'s attention, {layer}", "cuda", partial(_setup, layer))
    for name, layer in _LAYERS.items()
]
