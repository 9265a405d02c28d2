"""Drop-ins for Paddle's fused operators."""

from polykern._dispatch import trace_whole
from polykern.compat.paddle._attention import (
    flash_attention,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
    flash_attn_varlen_qkvpacked,
    scaled_dot_product_attention,
)
from polykern.compat.paddle._batch_norm import batch_norm
from polykern.compat.paddle._int8 import (
    dequant_int8,
    llm_int8_linear,
    matmul,
    quant_int8,
    quant_linear,
)
from polykern.compat.paddle._moe import moe_combine, moe_gate_dispatch, moe_gate_dispatch_permute
from polykern.compat.paddle._nms import multiclass_nms3
from polykern.compat.paddle._rope import fused_rotary_position_embedding
from polykern.compat.paddle._weight_only import (
    convert_weight,
    weight_dequantize,
    weight_only_linear,
    weight_quantize,
)

__all__ = [
    "batch_norm",
    "convert_weight",
    "dequant_int8",
    "flash_attention",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "flash_attn_varlen_qkvpacked",
    "fused_rotary_position_embedding",
    "llm_int8_linear",
    "matmul",
    "moe_combine",
    "moe_gate_dispatch",
    "moe_gate_dispatch_permute",
    "multiclass_nms3",
    "quant_int8",
    "quant_linear",
    "scaled_dot_product_attention",
    "weight_dequantize",
    "weight_only_linear",
    "weight_quantize",
]


trace_whole(globals())
