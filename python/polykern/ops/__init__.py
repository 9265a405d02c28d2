"""Private: each family's public functions, gradient rules and autocast roles."""

from importlib import import_module
from pkgutil import iter_modules

from polykern._operator import Operator
from polykern.ops import wkv

_FAMILIES = [import_module(f"{__name__}.{family.name}") for family in iter_modules(__path__)]
_DECLARED: list[Operator] = [op for family in _FAMILIES for op in family.OPERATORS]
OPERATORS = (*_DECLARED, *(op.gradient.operator for op in _DECLARED if op.gradient))

# Functions that a framework once had built in, by framework and path. Its shim installs them.
BUILT_INS = {"oneflow": {"_C.wkv": wkv.stateless_wkv}}
