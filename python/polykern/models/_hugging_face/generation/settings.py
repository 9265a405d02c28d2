"""All that a captured step takes for granted about a model: its modules, their settings, and
where its tensors lie. The tensors' values do not count, since a replay reads them anew."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
from transformers import PreTrainedConfig

from polykern import _kernel_choice, amp
from polykern._operator import Tensor
from polykern.models._hugging_face.hooks import any_user_hook
from polykern.torch._private import has_global_hooks

# Other code may depend on anything, such as a global variable.
_KNOWN_PACKAGES = ("torch", "transformers", "peft", "polykern")
_BY_VALUE = (bool, int, float, str, type(None), torch.dtype, torch.device, type)
_UNREAD = {"generation_config", "training", "_is_hf_initialized"}
_UNREAD |= set(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}


def why_not_model(model: Any) -> str | None:
    if has_global_hooks():
        return "every module has a hook"
    for name, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        name = name or "the model"
        if "forward" in vars(module):
            return f"{name} is offloaded, or something else has replaced its forward"
        if any_user_hook(hooks):
            return f"{name} has a hook"
        if module.training:
            return f"{name} is in training mode"
        if type(module).__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            return f"{name} is of the class {type(module).__name__}, whose code we don't know"
    return None


class Settings:
    """Keeps the tensors alive. Its `key` does not, and equals that of any model that is alike."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[Any] = []
        self._seen: dict[int, int] = {}
        self._device = device
        self.key = self._describe(model), _global_settings(device)
        self._copies = [copy(x) for x in self._containers]
        self._aliases = [x.detach() for x in self.tensors]

    def why_not(self) -> str | None:
        for x in self.tensors:
            if type(x) not in (torch.Tensor, torch.nn.Parameter):
                return f"it has tensors of the class {type(x).__name__}"
            if isinstance(x, torch.nn.Parameter) and x.device != self._device:
                return f"it has weights on {x.device}"
        return None

    def still_hold(self) -> bool:
        """Quick enough to ask before each step."""
        try:
            is_same = self._containers == self._copies
        except RuntimeError:  # It has compared two tensors.
            return False
        return (
            is_same
            and all(map(torch.Tensor.is_set_to, self.tensors, self._aliases))
            and self.key[1] == _global_settings(self._device)
        )

    def restore(self) -> None:
        for container, before in zip(self._containers, self._copies, strict=True):
            if isinstance(container, list):
                container[:] = before
            else:  # Other threads may be reading it, so it is never emptied.
                for name in set(container) - set(before):
                    container.remove(name) if isinstance(container, set) else container.pop(name)
                container.update(before)

    def _describe(self, x: Any) -> Any:
        if isinstance(x, _BY_VALUE):
            return x
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
            is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)
            return is_plain and (x.data_ptr(), x.dtype, x.shape, x.stride())
        if isinstance(x, tuple):
            return tuple([self._describe(item) for item in x])
        if id(x) in self._seen:
            return "again", self._seen[id(x)]
        self._seen[id(x)] = len(self._seen)
        if isinstance(x, torch.nn.Module):
            self._containers += x._forward_hooks, x._forward_pre_hooks
            return type(x), type(x).forward, self._describe(vars(x))
        if isinstance(x, PreTrainedConfig):
            return type(x), self._describe(vars(x))
        if isinstance(x, dict):
            self._containers.append(x)
            return [(name, self._describe(item)) for name, item in x.items() if name not in _UNREAD]
        if isinstance(x, list | set):
            self._containers.append(x)
            return [self._describe(item) for item in x]
        return type(x), id(getattr(x, "__func__", x))


def _global_settings(device: torch.device) -> tuple[Any, ...]:
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        _kernel_choice.current.get(),
        dict(amp.policy),
    )
