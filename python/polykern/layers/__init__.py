"""Private: the layers, written once. Each framework's `nn` module makes its own modules of them."""

from polykern.layers.attention import Attention
from polykern.layers.base import Cache, Layer
from polykern.layers.convolution import ShortConvolution
from polykern.layers.delta_rule import GatedDeltaNet, KimiDeltaAttention
from polykern.layers.experts import Experts, MixtureOfExperts, Router
from polykern.layers.mlp import GatedMLP
from polykern.layers.norm import RMSNorm
from polykern.layers.rwkv import RwkvTimeMix

__all__ = [
    "Attention",
    "Cache",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "KimiDeltaAttention",
    "Layer",
    "MixtureOfExperts",
    "RMSNorm",
    "Router",
    "RwkvTimeMix",
    "ShortConvolution",
]
