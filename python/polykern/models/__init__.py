"""Our operators in torch and Hugging Face models.

Importing this registers "polykern" with transformers as an `attn_implementation`, an
`experts_implementation` and a quantisation method.
"""

from polykern.models._accelerate import accelerate, release_graphs
from polykern.models._quantization.config import QuantizationConfig
from polykern.models._quantize import dequantize, quantize
from polykern.models._report import Report

__all__ = ["QuantizationConfig", "Report", "accelerate", "dequantize", "quantize", "release_graphs"]
