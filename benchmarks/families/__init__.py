"""The benchmark's rows, in a module for each family of operators."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.workload import Workload

WORKLOADS: list[Workload] = [
    row
    for family in iter_modules(__path__)
    for row in import_module(f"{__name__}.{family.name}").WORKLOADS
]
