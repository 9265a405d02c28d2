"""transformers' stacked experts, as `moe_experts` or as its steps one by one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import (
    ALL_EXPERTS_FUNCTIONS,
    grouped_mm_experts_forward,
)

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, report_to, why_not_now
from polykern.models._hugging_face.expert_gates import gate_options, is_plain_glu
from polykern.models._quantization.stored import Quantized
from polykern.models._report import Report
from polykern.torch._grouped_mm import has_fast_grouped_mm

# The sorted rows times their experts' matrices, given the weight's name, the rows and the offsets.
Product = Callable[[str, Tensor, Tensor], Tensor]
# A weight as `[E,N,K]`, and its scales if it is quantised, given its name.
StackOf = Callable[[str], tuple[Tensor, Tensor | None]]

NAME = "polykern"
_SETTING = "_experts_implementation_internal"
_PLAIN = (None, "eager", "auto", "grouped_mm", "batched_mm")
# What `run_experts` follows, of the settings that transformers' own product may read.
_KNOWN = {"num_experts", "has_gate", "has_bias", "has_post_expert_norm", "is_transposed"}
_KNOWN |= {"_is_expert_parallel", "act_fn", "_apply_gate"}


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
    """Why `run_layer` might not compute what the layer does."""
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
    if not torch.is_tensor(weight) or hasattr(type(weight), "__tensor_flatten__"):
        return f"its weights are of the class {type(weight).__name__}"
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        return f"its weights are {weight.dtype}"
    return why_not_permute(layer)


def why_not_permute(layer: Any) -> str | None:
    return "it has over 1024 experts" if layer.num_experts > 1024 else None


def _apply_gate(layer: Any, gate_up: Tensor) -> Tensor:
    if (options := gate_options(layer)) and is_plain_glu(options):
        return pk.glu(gate_up, activation=options["activation"])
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
    stack_of = partial(float_stack, self, hidden_states)
    arguments = self, hidden_states, top_k_index, top_k_weights
    first = self.gate_up_proj if getattr(self, "has_gate", True) else self.up_proj
    if not has_fast_grouped_mm(hidden_states, first, self.down_proj):
        return run_layer(stack_of, *arguments)

    def product(name: str, x: Tensor, offsets: Tensor) -> Tensor:
        return _multiply(x, stack_of(name)[0].to(x.dtype).mT, offsets[1:])

    return run_in_steps(product, *arguments)


def float_stack(layer: Any, x: Tensor, name: str) -> tuple[Tensor, None]:
    weight = getattr(layer, name)
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        weight = weight.to(x.dtype)
    return weight.mT if layer.is_transposed else weight, None


def _is_parallel(layer: Any) -> bool:
    """transformers 5.17 does not say."""
    return getattr(layer, "_is_expert_parallel", True)


def _own_choices(layer: Any, choices: Tensor) -> Tensor:
    """Other ranks' experts are marked by the number of this rank's."""
    return choices.masked_fill(choices >= layer.num_experts, -1) if _is_parallel(layer) else choices


def run_layer(
    stack_of: StackOf, self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """As one operator, unless the layer's own code must run between or after the products."""

    def product(name: str, x: Tensor, offsets: Tensor) -> Tensor:
        stack, scale = stack_of(name)
        return pk.grouped_matmul(x, stack, offsets, scale=scale)

    options = gate_options(self)
    if options is None or getattr(self, "has_post_expert_norm", False):
        return run_in_steps(product, self, hidden_states, top_k_index, top_k_weights)
    (gate_up, gate_up_scale), (down, down_scale) = stack_of("gate_up_proj"), stack_of("down_proj")
    out = pk.moe_experts(
        hidden_states,
        _own_choices(self, top_k_index),
        top_k_weights,
        gate_up,
        down,
        gate_up_bias=self.gate_up_proj_bias if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        gate_up_scale=gate_up_scale,
        down_scale=down_scale,
        **options,
    )
    return out.to(hidden_states.dtype)


def run_in_steps(
    product: Product, self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, rows, offsets = pk.moe_permute(
        hidden_states, _own_choices(self, top_k_index), self.num_experts
    )
    normed = getattr(self, "has_post_expert_norm", False)
    # torch's product leaves the rows after the last expert's unwritten, in both passes. They must
    # not reach a parameter whose gradient sums over all rows.
    sums_rows = self.has_bias or normed or any(child._parameters for child in self.children())
    expert_of_row = unused = None
    if sums_rows:
        places = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        expert_of_row = torch.bucketize(places, offsets[1:-1], right=True)
        unused = (places >= offsets[-1])[:, None] if _is_parallel(self) else None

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
