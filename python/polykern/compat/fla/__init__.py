"""Drop-ins for flash-linear-attention."""

from polykern._dispatch import trace_whole
from polykern.compat.fla._delta_rules import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_kda_gate,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from polykern.compat.fla._modules import causal_conv1d, rms_norm_gated

__all__ = [
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_kda_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "rms_norm_gated",
]


trace_whole(globals())
