"""Where torch's own grouped GEMM has kernels for Blackwell's tensor cores, which ours lacks."""

from __future__ import annotations

import torch

from polykern._operator import Tensor


def has_fast_grouped_mm(x: Tensor, *stacks: Tensor) -> bool:
    """Elsewhere it loops over the groups, waits for the host, and can't be traced."""
    if not x.is_cuda or torch.version.hip or x.shape[0] == 0:
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    is_aligned = not any([size % 8 for stack in stacks for size in stack.shape[1:]])
    is_served = torch.cuda.get_device_capability(x.device)[0] == 10
    return dtype == torch.bfloat16 and is_aligned and is_served
