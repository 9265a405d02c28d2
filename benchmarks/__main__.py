from __future__ import annotations

import argparse
import math
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from importlib import metadata
from itertools import chain
from pathlib import Path

import torch

from benchmarks import chart, generation, steps
from benchmarks.families import WORKLOADS
from benchmarks.timing import copy_rate, time_runs, with_backward
from benchmarks.workload import Setup, Workload
from polykern import _native, use_kernel

_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_PACKAGES = (
    "torch",
    "triton",
    "fla-core",
    "liger-kernel",
    "torchvision",
    "transformers",
    "paddlepaddle",
)


def _microseconds(seconds: list[float]) -> str:
    """Three figures are all that these timings hold."""
    values = [x * 1e6 for x in seconds]
    digits = [2 - math.floor(math.log10(x)) for x in values]
    return " / ".join(f"{round(x, n):,.{max(n, 0)}f}" for x, n in zip(values, digits, strict=True))


def _ratios(theirs: list[float], ours: list[float]) -> str:
    return " / ".join(f"{a / b:.2f}×" for a, b in zip(theirs, ours, strict=True))


def _row(workload: Workload, rate: float) -> str:
    torch.compiler.reset()  # Past eight variants, a compiled peer would run eagerly.
    torch.manual_seed(0)
    setup = workload.setup(workload.device)
    with use_kernel(setup.kernel) if setup.kernel else nullcontext():
        return _measure(workload, setup, rate)


def _measure(workload: Workload, setup: Setup, rate: float) -> str:
    setup.check()
    runs, absent = {"polykern": setup.ours}, []
    for name, make in setup.peers.items():
        try:
            runs[name] = make()
        except ImportError:
            absent.append(f"{name}: not installed")

    with torch.no_grad():
        passes = [time_runs(list(runs.values()), workload.device)]
    if setup.differentiated:
        both = [with_backward(run, setup.differentiated) for run in runs.values()]
        passes.append(time_runs(both, workload.device))

    ours, *others = ([seconds[i] for seconds in passes] for i in range(len(runs)))
    peers = [
        f"{name} {_microseconds(theirs)} ({_ratios(theirs, ours)})"
        for name, theirs in zip(list(runs)[1:], others, strict=True)
    ]
    floor = _microseconds([count / rate for count in setup.least_bytes[: len(passes)]])
    return (
        f"| {workload.name} | **{_microseconds(ours)}** | {'; '.join(peers + absent)} | {floor} |"
    )


def _machine(device: str, rate: float) -> str:
    info = _native.info()
    if device == "cuda":
        hardware = info.gpus[torch.cuda.current_device()].name
    else:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
        hardware = (
            f"{model[1] if model else platform.machine()}, {info.threads} threads, {info.isas[0]}"
        )
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return f"{hardware}; copy rate {rate / 1e9:,.0f} GB/s; {versions}."


def _operator_rows(device: str, only: str, rate: float) -> Iterator[str]:
    yield "| Workload | polykern | Peers | Floor |"
    yield "|---|---|---|---|"
    for workload in WORKLOADS:
        if workload.device == device and only in workload.name:
            yield _row(workload, rate)


def _printed(machine: str, rows: Iterator[str]) -> str:
    lines = []
    for line in chain([machine, ""], rows):
        print(line, flush=True)
        lines.append(line)
    return "\n".join(lines)


def _replace_table(name: str, table: str) -> None:
    page, begin = _PAGE.read_text(encoding="utf-8"), f"<!-- {name} table -->\n"
    first, end = page.index(begin) + len(begin), page.index(f"\n<!-- end of {name} table -->")
    _PAGE.write_text(page[:first] + table + page[end:], encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: every one found")
    parser.add_argument("--only", default="", metavar="TEXT", help="just print the rows named so")
    options = parser.parse_args()
    found = ["cpu"] + ["cuda"] * bool(_native.info().gpus and torch.cuda.is_available())
    if options.device and options.device not in found:
        sys.exit(f"--device {options.device}: polykern and torch find no such device")

    for device in [options.device] if options.device else found:
        rate = copy_rate(device)
        machine = _machine(device, rate)
        operators = _printed(machine, _operator_rows(device, options.only, rate))
        torch.cuda.empty_cache()
        whole = _printed(machine, steps.rows(device, options.only))
        if device == "cuda" and options.only in "generation":
            tokens = _printed(machine, generation.rows(rate))
        if not options.only:
            _replace_table(device, operators)
            _replace_table(f"{device} steps", whole)
            if device == "cuda":
                _replace_table("generation", tokens)
                chart.draw(whole, operators, _PAGE.with_name("speed.svg"))


if __name__ == "__main__":
    main()
