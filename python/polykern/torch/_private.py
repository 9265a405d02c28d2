"""Every private name of torch's that we use. A new torch may move any of them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, is_tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C import _after_autograd_keyset as after_autograd_keyset
from torch._C import _are_functorch_transforms_active as is_under_torch_func
from torch._C import _AutoDispatchBelowAutograd as BelowAutograd
from torch._C import _disabled_torch_function_impl as no_torch_function
from torch._C import _ExcludeDispatchKeyGuard as ExcludingKeys
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_torch_function_mode_enabled as is_in_function_mode
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C import _nn as built_in_functions
from torch.autograd import _profiler_enabled as is_profiling
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "BatchNorm",
    "BelowAutograd",
    "DispatchKey",
    "DispatchKeySet",
    "ExcludingKeys",
    "TorchDispatchMode",
    "after_autograd_keyset",
    "built_in_functions",
    "count_dispatch_modes",
    "has_global_hooks",
    "has_hooks",
    "is_any_autocast_enabled",
    "is_in_forward_mode",
    "is_in_function_mode",
    "is_jit_tracing",
    "is_profiling",
    "is_under_torch_func",
    "no_torch_function",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "without_modes",
    "written_by",
]


def is_in_forward_mode() -> bool:
    in_forward_mode: bool = forward_ad._current_level >= 0
    return in_forward_mode


def has_hooks(module: modules.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    return bool(
        modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def written_by(op: Any, arguments: Any, keywords: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call of a torch operator writes in place."""
    for i, formal in enumerate(op._schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            given = arguments[i] if i < len(arguments) else keywords.get(formal.name)
            yield from filter(is_tensor, tree_flatten(given)[0])
