"""Private: a package for each family of operators.

Each holds the public functions with their gradient rules and autocast roles. Its `reference` says
what they compute, in slow and unchecked float64 NumPy, and its `cases` are seeded calls.
"""

from importlib import import_module
from pkgutil import iter_modules

from polykern._operator import Operator
from polykern.ops import wkv

FAMILIES = [import_module(f"{__name__}.{family.name}") for family in iter_modules(__path__)]
_DECLARED: list[Operator] = [op for family in FAMILIES for op in family.OPERATORS]
OPERATORS = (*_DECLARED, *(op.gradient.operator for op in _DECLARED if op.gradient))

# Functions that a framework once had built in, by framework and path. Its shim installs them.
BUILT_INS = {"oneflow": {"_C.wkv": wkv.stateless_wkv}}
