"""transformers' stacked experts, as our permute and combine around torch's grouped product."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import activations
from transformers.integrations.moe import (
    ALL_EXPERTS_FUNCTIONS,
    _default_apply_gate,
    grouped_mm_experts_forward,
)

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, report_to, why_not_now
from polykern.models._quantization.stored import Quantized
from polykern.models._report import Report
from polykern.models._swapping import is_watched

# The sorted rows times their experts' matrices, given the weight's name, the rows and the offsets.
Product = Callable[[str, Tensor, Tensor], Tensor]

NAME = "polykern"
_SETTING = "_experts_implementation_internal"
_PLAIN = (None, "eager", "auto", "grouped_mm", "batched_mm")
# What `run_experts` follows, of the settings that transformers' own product may read.
_KNOWN = {"num_experts", "has_gate", "has_bias", "has_post_expert_norm", "is_transposed"}
_KNOWN |= {"_is_expert_parallel", "act_fn", "_apply_gate"}
_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    torch.nn.ReLU: "relu",
}


def swap_experts(model: Any, report: Report) -> None:
    """The setting is a configuration's, which also reaches layers that parallelism has wrapped."""
    by_config: dict[int, dict[str, Any]] = {}
    for name, module in model.named_modules():
        if are_experts(module) and not isinstance(module, Quantized):
            by_config.setdefault(id(getattr(module, "config", None)), {})[name] = module

    for layers in by_config.values():
        if reason := next(filter(None, map(_why_not_swap, layers.values())), None):
            for name in layers:
                report._skip(name, f"moe: {reason}")
            continue
        for name, layer in layers.items():
            report._swap(name, "moe")
            report_to(report, name, layer)
            import_on_unpickling(layer)
            report._undo.append(partial(delattr, layer, "_polykern"))
        report._undo.append(
            partial(setattr, layer.config, _SETTING, getattr(layer.config, _SETTING))
        )
        setattr(layer.config, _SETTING, NAME)


def import_on_unpickling(module: Any) -> None:
    """Pickles name a function by its module, and importing ours registers our names."""
    module._polykern = run_experts


def are_experts(module: Any) -> bool:
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed")


def why_unknown(layer: Any) -> str | None:
    """Why `run_with` might not compute what the layer does."""
    forward = type(layer).forward
    scope = inspect.getclosurevars(forward).nonlocals if hasattr(forward, "__wrapped__") else {}
    if scope.get("experts_interface") is not ALL_EXPERTS_FUNCTIONS:
        return "it has a forward of its own"
    if unknown := set(grouped_mm_experts_forward.__code__.co_names) & set(vars(layer)) - _KNOWN:
        return f"we do not know the meaning of its {min(unknown)}"
    return None


def _why_not_swap(layer: Any) -> str | None:
    if reason := why_unknown(layer):
        return reason
    if (name := getattr(layer.config, _SETTING, None)) not in _PLAIN:
        return "it is accelerated already" if name == NAME else f'it is set to "{name}"'
    return _why_not(layer)


def _why_not(layer: Any) -> str | None:
    weight = layer.down_proj
    if getattr(weight, "dtype", None) not in (torch.float32, torch.float16, torch.bfloat16):
        return f"torch's grouped product takes no {getattr(weight, 'dtype', 'packed weights')}"
    if weight.shape[1] % 8 or weight.shape[2] % 8:
        return "torch's grouped product needs sizes that 8 divides"
    return why_not_permute(layer)


def why_not_permute(layer: Any) -> str | None:
    return "it has over 1024 experts" if layer.num_experts > 1024 else None


def _apply_gate(layer: Any, gate_up: Tensor) -> Tensor:
    act_fn = getattr(layer, "act_fn", None)
    is_default = getattr(layer._apply_gate, "__func__", None) is _default_apply_gate
    if is_default and type(act_fn) in _ACTIVATIONS and not is_watched(act_fn):
        return pk.glu(gate_up, activation=_ACTIVATIONS[type(act_fn)])
    return layer._apply_gate(gate_up)


def _multiply(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The weight's gradient comes first and frees x, so that x and its gradient never coexist."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and weight.requires_grad):
        return torch.nn.functional.grouped_mm(x, weight, offs=ends)
    y = torch.nn.functional.grouped_mm(x, weight.detach(), offs=ends)
    return _WithWeightGradient.apply(y, x.detach(), weight, ends)


class _WithWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, ends)
        ctx.is_transposed = weight.stride(1) == 1
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, ends), grad = ctx.saved_tensors, grad.contiguous()
        if ctx.is_transposed:  # In the weight's own layout, or autograd would copy it.
            return grad, None, torch.nn.functional.grouped_mm(grad.T, x, offs=ends).mT, None
        return grad, None, torch.nn.functional.grouped_mm(x.T, grad, offs=ends), None


def run_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if reason := _why_not(self) or why_not_now(hidden_states, top_k_weights):
        decline(self, "moe", reason)
        return type(self).forward.__wrapped__(self, hidden_states, top_k_index, top_k_weights)
    return run_with(partial(float_product, self), self, hidden_states, top_k_index, top_k_weights)


def float_product(layer: Any, name: str, x: Tensor, offsets: Tensor) -> Tensor:
    weight = getattr(layer, name).to(x.dtype)
    return _multiply(x, weight if layer.is_transposed else weight.transpose(1, 2), offsets[1:])


def run_with(
    product: Product, self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    count = self.num_experts
    # Other ranks' experts are marked by this number. transformers 5.17 does not say when.
    is_parallel = getattr(self, "_is_expert_parallel", True)
    if is_parallel:
        top_k_index = top_k_index.masked_fill(top_k_index >= count, -1)
    x, rows, offsets = pk.moe_permute(hidden_states, top_k_index, count)
    normed = getattr(self, "has_post_expert_norm", False)
    # The product leaves the rows after the last expert's unwritten, in both passes. They must not
    # reach a parameter whose gradient sums over all rows.
    sums_rows = self.has_bias or normed or any(child._parameters for child in self.children())
    expert_of_row = unused = None
    if sums_rows:
        places = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        expert_of_row = torch.bucketize(places, offsets[1:-1], right=True)
        unused = (places >= offsets[-1])[:, None] if is_parallel else None

    def used(x: Tensor) -> Tensor:
        return x if unused is None else x.masked_fill(unused, 0)

    def project(x: Tensor, name: str) -> Tensor:
        y = product(name, x, offsets)
        if self.has_bias:
            y = y + getattr(self, f"{name}_bias")[expert_of_row].to(y.dtype)
        return used(y)

    if getattr(self, "has_gate", True):
        inner = _apply_gate(self, project(x, "gate_up_proj"))
    else:
        inner = self.act_fn(project(x, "up_proj"))
    y = project(used(inner.to(x.dtype)), "down_proj")
    if normed:
        y = self._apply_post_expert_norm(y, expert_of_row)
    return pk.moe_combine(y, top_k_weights, rows).to(hidden_states.dtype)
