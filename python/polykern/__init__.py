"""Fused kernels for language and vision models.

Every function takes torch, Paddle or OneFlow tensors, with autograd, or NumPy or CuPy arrays,
and returns the same kind on the same device.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from polykern import _native, amp
from polykern._audit import GateReport, kda_gate_report, record_kda_gates
from polykern._dispatch import trace_whole as _trace_whole
from polykern._gpu_errors import raise_gpu_errors
from polykern._kernel_choice import explain, use_kernel
from polykern.ops.attention import attention, attention_decode
from polykern.ops.batch_norm import batch_norm
from polykern.ops.causal_conv1d import causal_conv1d, causal_conv1d_decode
from polykern.ops.cross_entropy import cross_entropy, linear_cross_entropy
from polykern.ops.experts import grouped_matmul, moe_experts
from polykern.ops.glu import glu
from polykern.ops.kda import kda, kda_decode
from polykern.ops.linear import a8w8_linear, int8_matmul, matmul, weight_only_linear
from polykern.ops.moe import moe_combine, moe_dispatch, moe_permute
from polykern.ops.nms import multiclass_nms
from polykern.ops.norm import layer_norm, rms_norm
from polykern.ops.quantize import dequantize, dequantize_weight, quantize, quantize_weight
from polykern.ops.rope import rope
from polykern.ops.routing import moe_route
from polykern.ops.wkv import wkv

__version__: str = _native.version
__all__ = [
    "GateReport",
    "a8w8_linear",
    "amp",
    "attention",
    "attention_decode",
    "batch_norm",
    "causal_conv1d",
    "causal_conv1d_decode",
    "cross_entropy",
    "dequantize",
    "dequantize_weight",
    "explain",
    "glu",
    "grouped_matmul",
    "int8_matmul",
    "kda",
    "kda_decode",
    "kda_gate_report",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "moe_permute",
    "moe_route",
    "multiclass_nms",
    "quantize",
    "quantize_weight",
    "raise_gpu_errors",
    "record_kda_gates",
    "rms_norm",
    "rope",
    "use_kernel",
    "weight_only_linear",
    "wkv",
]
_trace_whole(globals())


def __getattr__(name: str) -> _ModuleType:
    """These two import torch, so they wait for their first use."""
    if name in ("models", "distributed"):
        return _import_module(f"polykern.{name}")
    raise AttributeError(f"module 'polykern' has no attribute {name!r}")
