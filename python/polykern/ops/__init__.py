"""Private: each family's public functions, output shapes, gradient rules and autocast roles."""

from polykern.ops import attention, batch_norm, kda, linear, moe, nms, quantize, rope, wkv

_FAMILIES = (wkv, rope, moe, batch_norm, nms, kda, attention, quantize, linear)
_DECLARED = [op for family in _FAMILIES for op in family.OPERATORS]
OPERATORS = (*_DECLARED, *(op.gradient.operator for op in _DECLARED if op.gradient))

# Functions that a framework once had built in, by framework and path. Its shim installs them.
BUILT_INS = {"oneflow": {"_C.wkv": wkv.stateless_wkv}}
