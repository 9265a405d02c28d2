"""`experts_implementation="polykern"`: our permute and combine around torch's grouped product."""

from __future__ import annotations

from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor


def is_layer(module: Any) -> bool:
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed")


def why_not(model: Any, layer: Any) -> str | None:
    weight = layer.down_proj
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"torch's grouped product takes no {weight.dtype}"
    if any(size % 8 for size in weight.shape[1:]):
        return "torch's grouped product needs sizes that 8 divides"
    if layer.num_experts > 1024:
        return "it has over 1024 experts"
    return None


def run_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    count = self.num_experts
    if getattr(self, "_is_expert_parallel", False):  # Other ranks' experts are marked so.
        top_k_index = top_k_index.masked_fill(top_k_index >= count, -1)
    x, rows, offsets = pk.moe_permute(hidden_states, top_k_index, count)
    normed = getattr(self, "has_post_expert_norm", False)
    expert_of_row = None
    if self.has_bias or normed:
        places = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        expert_of_row = torch.bucketize(places, offsets[1:-1], right=True)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name).to(x.dtype)
        weight = weight if self.is_transposed else weight.transpose(1, 2)
        y = torch.nn.functional.grouped_mm(x, weight, offs=offsets[1:])
        return y + getattr(self, f"{name}_bias")[expert_of_row].to(y.dtype) if self.has_bias else y

    if getattr(self, "has_gate", True):
        inner = self._apply_gate(project(x, "gate_up_proj"))
    else:
        inner = self.act_fn(project(x, "up_proj"))
    y = project(inner.to(x.dtype), "down_proj")
    if normed:
        y = self._apply_post_expert_norm(y, expert_of_row)
    return pk.moe_combine(y, top_k_weights, rows).to(hidden_states.dtype)
