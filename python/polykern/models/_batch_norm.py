"""torch's BatchNorm layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

import polykern as pk
import polykern.distributed
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._report import Report
from polykern.models._swapping import is_swapped, swap_forward
from polykern.torch._private import BatchNorm


def swap_batch_norms(model: Any, report: Report) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, BatchNorm) or is_swapped(module):
            continue
        if isinstance(module, LazyModuleMixin):
            report._skip(name, "batch_norm: it is lazy, so run the model once first")
        elif type(module).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward):
            report._skip(name, f"batch_norm: {type(module).__name__} has a forward of its own")
        else:
            swap_forward(report, name, module, "batch_norm", _forward_for)


def _forward_for(base: type) -> Callable[..., Tensor]:
    return _forward


def _forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    if not torch.jit.is_scripting():  # TorchScript compiles only the other branch.
        return _normalise(self, input)
    return self._own_forward(input)


def _normalise(self: Any, input: Tensor) -> Tensor:
    if reason := why_not_now(input, self.weight):
        decline(self, "batch_norm", reason)
        return self._own_forward(input)
    self._check_input_dim(input)
    momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
    if self.training and not self.track_running_stats:
        running = (None, None)
    elif self.training and self.num_batches_tracked is not None:
        self.num_batches_tracked.add_(1)
        if self.momentum is None:
            momentum = 1 / float(self.num_batches_tracked)

    normalise: Callable[..., Tensor] = pk.batch_norm
    if isinstance(self, nn.SyncBatchNorm) and self.training and dist.is_initialized():
        normalise = partial(polykern.distributed.batch_norm, group=self.process_group)
    training = self.training or self.running_mean is None
    return normalise(
        input, *running, self.weight, self.bias, training=training, momentum=momentum, eps=self.eps
    )
