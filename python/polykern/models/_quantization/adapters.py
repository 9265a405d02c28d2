"""Keeps what PEFT trains in floats, since a quantised weight has no gradient."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from torch import nn

from polykern.models._quantization.stored import quantized_weights

_trained_copies: WeakSet[nn.ModuleDict] = WeakSet()


def adapters_in(model: Any) -> set[Any]:
    """PEFT's layers list theirs."""
    found = set()
    for module in model.modules():
        listed = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            if name in listed or name.startswith("lora_"):
                found |= set(child.modules())
        # It replaces its base layer's parameter in every call.
        if type(module).__name__ == "ParamWrapper":
            found.add(module.base_layer)
    return found


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    """PEFT copies its `modules_to_save` and unfreezes their parameters, which would miss ours."""
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        _trained_copies.add(child)
    elif isinstance(parent, nn.ModuleDict) and parent in _trained_copies and child is not None:
        for _, weight in quantized_weights(child):
            weight.restore(weight.dequantized())


nn.modules.module.register_module_module_registration_hook(_on_new_child)
