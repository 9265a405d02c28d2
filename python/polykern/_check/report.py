"""`python -m polykern check`: a table of errors for every installed library and device."""

from __future__ import annotations

import math
import subprocess
import sys
from importlib.util import find_spec

from polykern import _native
from polykern._check.case import Case
from polykern._check.cases import CASES
from polykern._check.compare import TOLERANCES, measure
from polykern._check.drivers import DRIVERS, Driver

_ROW = "{:<9}{:<7}{:<26}{:<10}{:>9}{:>11}{:>9}  {}"


def _check_family(driver: Driver, cases: list[Case], dtype: str) -> bool:
    worst: dict[bool, tuple[float, str]] = {}
    for case in cases:
        try:
            errors = measure(case, dtype, driver)
        except Exception as error:
            errors = {f"{type(error).__name__}: {error}": math.inf}
        for name, size in errors.items():
            is_grad, size = name.startswith("grad "), math.inf if math.isnan(size) else size
            worst[is_grad] = max(worst.get(is_grad, (-1.0, "")), (size, f"{case.name}: {name}"))

    largest, where = max(worst.values())
    passed = largest <= TOLERANCES[dtype]
    sizes = [f"{worst[is_grad][0]:.1e}" if is_grad in worst else "-" for is_grad in (False, True)]
    labels = driver.name, driver.device, cases[0].family.name, dtype
    verdict = "ok" if passed else f"MISS ({where})"
    print(_ROW.format(*labels, *sizes, f"{TOLERANCES[dtype]:.0e}", verdict), flush=True)
    return passed


def check_library(name: str) -> bool:
    passed, info, library = True, _native.info(), DRIVERS[name]()
    if library.has_gpu() and not info.gpus:
        print(f"{name} sees a GPU that polykern can't use: {info.no_gpu_reason}", flush=True)
        passed = False
    for device in library.devices():
        driver = DRIVERS[name](device)
        for family in dict.fromkeys(c.family.name for c in CASES):
            for dtype in driver.dtypes():
                cases = [
                    c
                    for c in CASES
                    if c.family.name == family and c.everywhere and dtype in c.dtypes
                ]
                if cases:
                    passed &= _check_family(driver, cases, dtype)
    return passed


def check(libraries: list[str] | None) -> bool:
    print(
        _ROW.format("library", "device", "operator", "dtype", "outputs", "gradients", "limit", "")
    )
    failed = []
    for name in libraries or [name for name in DRIVERS if find_spec(name)]:
        # A process each, since frameworks clash and a crash in one should not hide the rest.
        sys.stdout.flush()
        run = subprocess.run(
            [sys.executable, "-m", __name__, name], stderr=subprocess.PIPE, text=True, check=False
        )
        if run.returncode != 0:
            failed.append(name)
            print(run.stderr, end="", file=sys.stderr)
    print("\nErrors are the largest relative L2 distance from the float64 reference.")
    print(f"FAILED in {', '.join(failed)}." if failed else "All checks passed.")
    return not failed


if __name__ == "__main__":
    sys.exit(0 if check_library(sys.argv[1]) else 1)
