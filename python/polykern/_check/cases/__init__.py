"""One seeded table of cases for each family of operators."""

from importlib import import_module
from pkgutil import iter_modules

from polykern._check.case import Case

_FAMILIES = [import_module(f"{__name__}.{family.name}") for family in iter_modules(__path__)]
CASES: tuple[Case, ...] = tuple(case for family in _FAMILIES for case in family.CASES)
