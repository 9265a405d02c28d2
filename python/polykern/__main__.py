"""The command line: `python -m polykern info` and `python -m polykern check`."""

from __future__ import annotations

import argparse
import sys
from importlib import metadata
from importlib.util import find_spec

from polykern import __version__, _native
from polykern._check.drivers import DRIVERS
from polykern._check.report import check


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


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m polykern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build, the hardware and the frameworks found")
    checker = commands.add_parser("check", help="compare every operator with its float64 reference")
    checker.add_argument(
        "--framework",
        action="append",
        choices=list(DRIVERS),
        help="check only this one; may be repeated (default: all that are installed)",
    )
    options = parser.parse_args()
    if options.command == "info":
        try:
            _print_info()
        except ValueError as error:
            parser.error(str(error))
        return 0
    for name in options.framework or ():
        if not find_spec(name):
            parser.error(f"--framework {name} is not installed")
    return 0 if check(options.framework) else 1


if __name__ == "__main__":
    sys.exit(_main())
