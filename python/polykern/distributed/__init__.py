"""Operators across the ranks of a `torch.distributed` group. Each takes and returns a shard.

Every rank of the group must make the same calls, and the same backward passes.
"""

from polykern.distributed._attention import attention
from polykern.distributed._batch_norm import batch_norm
from polykern.distributed._experts import moe_combine, moe_dispatch, moe_experts
from polykern.distributed._kda import kda
from polykern.distributed._wkv import wkv

__all__ = ["attention", "batch_norm", "kda", "moe_combine", "moe_dispatch", "moe_experts", "wkv"]
