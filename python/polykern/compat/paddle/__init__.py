"""Drop-ins for Paddle's fused operators."""

from polykern.compat.paddle._attention import (
    flash_attention,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
)
from polykern.compat.paddle._batch_norm import batch_norm
from polykern.compat.paddle._moe import moe_combine, moe_gate_dispatch
from polykern.compat.paddle._nms import multiclass_nms3
from polykern.compat.paddle._rope import fused_rotary_position_embedding

__all__ = [
    "batch_norm",
    "flash_attention",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "fused_rotary_position_embedding",
    "moe_combine",
    "moe_gate_dispatch",
    "multiclass_nms3",
]
