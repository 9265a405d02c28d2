"""What the shared tests know about each family of operators, in a module of the family's name.

A module draws valid calls with `cases_of`. Its `gpu_kernels` lists the kernels that must take a
case, fastest first, so that one which starts to decline fails a test.
"""

from importlib import import_module

import polykern as pk
from helpers.strategies import FAMILIES
from polykern import ops

__all__ = ["FAMILIES", "FORWARD_ONLY", "kernels_for"]

# These have no backward pass, so they can't be forced on a case with gradients.
FORWARD_ONLY = ("gpu_mixed", "gpu_recurrent", "gpu_split")

_MODULES = [import_module(x.__name__.replace(ops.__name__, __name__)) for x in ops.FAMILIES]
_MODULE_OF = {case.family.name: module for module in _MODULES for case in module.cases.CASES}


def kernels_for(case, device, dtype="float32"):
    """Those that must take the case, fastest first."""
    module = _MODULE_OF[case.family.name]
    if device != "cpu":
        return module.gpu_kernels(case, case.build(case.generator("inputs")), dtype)
    special = getattr(module, "special_cpu_kernels", lambda _: [])(case)
    return special + [f"cpu_{isa}" for isa in pk._native.info().isas if isa != "amx"]
