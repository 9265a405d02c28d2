"""The command line, `python -m polykern`."""

from __future__ import annotations

import argparse
import io
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from polykern import __version__, _audit, _native
from polykern._adapters import BuildError
from polykern._check.drivers import DRIVERS
from polykern._check.report import check
from polykern._dispatch import is_implicit_import
from polykern._operator import Array
from polykern.ops.kda import GATES

_ADAPTED = ("paddle", "oneflow")


def _installed_version(library: str, distributions: dict[str, list[str]]) -> str:
    if not find_spec(library):
        return "not installed"
    return metadata.version(distributions[library][0]) if library in distributions else "installed"


def _print_info() -> None:
    info = _native.info()
    rows = [
        ("polykern", __version__),
        ("back ends", ", ".join(info.back_ends)),
        ("CPU ISA", f"{info.isas[0]} (usable: {', '.join(info.isas)})"),
        ("CPU threads", str(info.threads)),
    ]
    rows += [
        (f"GPU {index}", f"{gpu.name}, {gpu.architecture}, {gpu.memory_bytes / 2**30:.0f} GiB")
        for index, gpu in enumerate(info.gpus)
    ] or [("GPUs", f"none ({info.no_gpu_reason})")]
    distributions = dict(metadata.packages_distributions())
    rows += [(library, _installed_version(library, distributions)) for library in DRIVERS]
    for label, value in rows:
        print(f"{label:<13}{value}")


def _read_arrays(path: str) -> list[Array]:
    """Saving several times to one open file, say once a layer, puts them one after another."""
    try:
        with open(path, "rb") as file:
            content = io.BytesIO(data := file.read())
        arrays = [np.lib.format.read_array(content)]
        while content.tell() < len(data):
            arrays.append(np.lib.format.read_array(content))
    except OSError as error:
        raise ValueError(f"can't read {path}: {error.strerror}") from None
    except Exception as error:  # A damaged header can raise nearly anything.
        raise ValueError(f"{path} must hold only arrays saved by numpy.save: {error}") from None
    return arrays


def _check_gates(path: str, gates: Array, gate: str) -> None:
    if gates.dtype.kind != "f":
        raise ValueError(f"{path} must hold float16, float32 or float64, got {gates.dtype}")
    if np.isnan(gates).any():
        raise ValueError(f"{path} must hold numbers, got NaN")
    if gate == "log" and (gates > 0).any():
        raise ValueError(
            f"{path} must hold log decays, which are at most 0, got {gates.max():g}. "
            "For raw gates, add --gate softplus or --gate sigmoid."
        )


def _print_audit(options: argparse.Namespace) -> None:
    sizes, bound = options.chunk_sizes, options.lower_bound
    _audit.check_options(sizes, bound)
    if options.gates is None:
        print(_audit.table(sizes, bound))
        return
    reports = []
    for gates in _read_arrays(options.gates):
        _check_gates(options.gates, gates, options.gate)
        reports.append(_audit.kda_gate_report(gates, sizes, gate=options.gate, lower_bound=bound))
    for number, report in enumerate(reports, 1):
        print(f"Array {number} of {len(reports)}\n{report}" if len(reports) > 1 else report)


def _build_native(frameworks: list[str]) -> None:
    is_implicit_import.set(True)  # Or Paddle's shim would try first, and only warn.
    for name in frameworks:
        print(import_module(f"polykern.{name}._adapter").ADAPTER.build())


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m polykern")
    parser.add_argument(
        "--cmake-dir",
        action="store_true",
        help="print the folder that find_package(polykern) needs",
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="show the build, the hardware and the frameworks found")
    checker = commands.add_parser("check", help="compare every operator with its float64 reference")
    checker.add_argument(
        "--framework",
        action="append",
        choices=list(DRIVERS),
        help="check only this one; may be repeated (default: all that are installed)",
    )
    builder = commands.add_parser(
        "build-native", help="compile the adapters that Paddle's and OneFlow's graphs need"
    )
    builder.add_argument(
        "--framework",
        action="append",
        choices=_ADAPTED,
        help="build only for this one; may be repeated (default: all that are installed)",
    )
    audit = commands.add_parser("audit", help="say which KDA gates overflow other chunked kernels")
    audit.add_argument(
        "gates",
        nargs="?",
        metavar="GATES.npy",
        help="g, as [B,T,HV,K] or [B,T,HV] (default: print only the limits)",
    )
    audit.add_argument("--lower-bound", type=float, help="the least g that the model's gate gives")
    audit.add_argument("--gate", choices=GATES, default="log", help="the formula for raw gates")
    audit.add_argument(
        "--chunk-sizes", type=int, nargs="+", default=_audit.CHUNK_SIZES, metavar="SIZE"
    )
    options = parser.parse_args()
    if options.cmake_dir == bool(options.command):
        parser.error("give either a command or --cmake-dir")
    if options.cmake_dir:
        print(Path(_native.__file__).parent / "lib" / "cmake" / "polykern")
        return 0
    if options.command in ("info", "audit"):
        try:
            _print_info() if options.command == "info" else _print_audit(options)
        except ValueError as error:
            parser.error(str(error))
        return 0
    for name in options.framework or ():
        if not find_spec(name):
            parser.error(f"--framework {name} is not installed")
    if options.command == "check":
        return 0 if check(options.framework) else 1
    frameworks = options.framework or [name for name in _ADAPTED if find_spec(name)]
    if not frameworks:
        parser.error("build-native needs Paddle or OneFlow, and neither is installed")
    try:
        _build_native(frameworks)
    except BuildError as error:
        parser.exit(1, f"{error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
