"""Every family's seeded cases."""

from importlib import import_module

from polykern._check.case import Case
from polykern.ops import FAMILIES

CASES: tuple[Case, ...] = tuple(
    case for family in FAMILIES for case in import_module(f"{family.__name__}.cases").CASES
)
