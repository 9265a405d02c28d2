"""What each operator computes, in float64 NumPy. These are specifications, slow and unchecked."""

from polykern.reference._attention import attention, attention_decode, attention_grads
from polykern.reference._batch_norm import batch_norm, batch_norm_grads
from polykern.reference._kda import kda, kda_decode, kda_grads
from polykern.reference._linear import (
    a8w8_linear,
    dequantize,
    dequantize_weight,
    int8_matmul,
    matmul,
    matmul_grads,
    quantize,
    quantize_weight,
    weight_only_linear,
    weight_only_linear_grads,
)
from polykern.reference._moe import (
    moe_combine,
    moe_combine_grads,
    moe_dispatch,
    moe_dispatch_grads,
    moe_permute,
)
from polykern.reference._nms import multiclass_nms
from polykern.reference._rope import rope, rope_grads
from polykern.reference._wkv import wkv, wkv_grads

__all__ = [
    "a8w8_linear",
    "attention",
    "attention_decode",
    "attention_grads",
    "batch_norm",
    "batch_norm_grads",
    "dequantize",
    "dequantize_weight",
    "int8_matmul",
    "kda",
    "kda_decode",
    "kda_grads",
    "matmul",
    "matmul_grads",
    "moe_combine",
    "moe_combine_grads",
    "moe_dispatch",
    "moe_dispatch_grads",
    "moe_permute",
    "multiclass_nms",
    "quantize",
    "quantize_weight",
    "rope",
    "rope_grads",
    "weight_only_linear",
    "weight_only_linear_grads",
    "wkv",
    "wkv_grads",
]
