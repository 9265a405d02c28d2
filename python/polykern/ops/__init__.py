"""Private: each family's public functions, output shapes, gradient rules and autocast roles."""

from polykern.ops import rope, wkv

OPERATORS = (*wkv.OPERATORS, *rope.OPERATORS)

# Functions that a framework once had built in, by framework and path. Its shim installs them.
BUILT_INS = {"oneflow": {"_C.wkv": wkv.stateless_wkv}}
