"""One seeded table of cases for each family of operators."""

from polykern._check.cases import rope, wkv

CASES = (*wkv.CASES, *rope.CASES)
