from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

from torch import nn

import polykern as pk
from polykern._operator import Tensor
from polykern.models._accelerate import check_model, hugging_face
from polykern.models._linear import BITS, QuantizedLinear, parent_of, replace_layer
from polykern.models._report import Report

_ROUTERS = ("gate", "router", "shared_expert_gate")
_MOST_INT8_TERMS = 131_071


def quantize(model: Any, scheme: str, *, group_size: int | None = None) -> Report:
    """Quantises a torch model's linear layers, in place.

    The report holds the original layers for `undo`, so drop it to free them.

    Args:
        scheme: "a8w8" multiplies in int8. "w8" and "w4" quantise only the weights.
        group_size: 32, 64 or 128 weights to a scale. By default "w4" takes 64, or 32 where that
            does not divide a row, and the others have one scale a row. "a8w8" has no groups.
    """
    check_model("quantize", model)
    if not isinstance(scheme, str) or scheme not in BITS:
        raise ValueError(f"quantize: scheme must be one of {tuple(BITS)}, got {scheme!r}")
    sizes = (None,) if scheme == "a8w8" else (None, 32, 64, 128)
    if group_size not in sizes:
        raise ValueError(f"quantize: group_size must be one of {sizes}, got {group_size!r}")
    if any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError("quantize: model must not be quantised already, got one that is")

    report, layers = Report(), {}
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    heads = [
        m.get_output_embeddings() for m in model.modules() if hasattr(m, "get_output_embeddings")
    ]
    heads = [x for head in heads if isinstance(head, nn.Module) for x in head.modules()]
    adapters = _adapters(model)
    for name, module in model.named_modules():
        if hasattr(module, "num_experts") and hasattr(module, "down_proj"):
            report._skip(name, "stacked experts have no quantised grouped product")
        if (weight := _weight_of(module)) is None:
            continue
        size = weight.shape[1]
        group = group_size or ((32 if size % 64 else 64) if scheme == "w4" else None)
        reasons = {
            "it is the model itself, so put it in a container": not name,
            "it is the output layer": module in heads,
            "it belongs to an adapter": module in adapters,
            "its weight is shared": uses[id(module.weight)] > 1,
            "it routes tokens": name.removesuffix(".base_layer").rpartition(".")[2] in _ROUTERS,
            f"{type(module).__name__} is not a plain linear layer": not _is_plain(module),
            f"groups of {group} do not divide its {size} inputs": size % (group or 1),
            "its sums could overflow int32": scheme == "a8w8" and size > _MOST_INT8_TERMS,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            report._skip(name, reason)
            continue
        stored = pk.quantize_weight(weight.detach(), bits=BITS[scheme], group_size=group)
        layers[name] = QuantizedLinear(
            scheme, *stored, module.bias, weight.dtype, parent_of(model, name)
        )
        layers[name].train(module.training)

    # Only now, so that an error above leaves the model as it was.
    for name, layer in layers.items():
        report._undo.append(partial(_restore, model, name, model.get_submodule(name), layer))
        report._swap(name, scheme)
        replace_layer(model, name, layer)
    if hugging_face:
        hugging_face.record_quantisation(model, report)
    return report


def _adapters(model: Any) -> set[Any]:
    """They are what is trained, and a quantised layer can't be. PEFT's layers list theirs."""
    found = set()
    for module in model.modules():
        listed = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            if name in listed or name.startswith("lora_"):
                found |= set(child.modules())
    return found


def _restore(model: Any, name: str, original: Any, layer: QuantizedLinear) -> None:
    """The original catches up with what has happened to the model since."""
    original.to(layer.scale.device, layer.dtype).train(layer.training)
    original.weight.detach().mul_(layer.rescaled_by)
    replace_layer(model, name, original)


def _weight_of(module: Any) -> Tensor | None:
    """As `[N,K]`, if it is a linear layer."""
    if isinstance(module, nn.Linear):
        return module.weight
    return module.weight.T if _is_gpt2s_linear(module) else None


def _is_gpt2s_linear(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def _is_plain(module: Any) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return (type(module) is nn.Linear or _is_gpt2s_linear(module)) and not hooked
