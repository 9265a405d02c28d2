"""The parts of `quantize` and `dequantize` that need torch alone."""
