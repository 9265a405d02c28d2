"""Checks the rules that keep operators, frameworks and back ends from multiplying.

1. An operator never names a framework.
2. A framework's shim never names an operator.
3. The runtime includes no back end and no operator.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FRAMEWORKS = {"torch", "paddle", "oneflow", "cupy", "numpy"}
# In a line that includes a header or names a library.
NATIVE_USE = re.compile(
    r"(#\s*include|find_package|link_libraries).*\b(torch|aten|c10|paddle|phi|oneflow|cupy|numpy)",
    re.IGNORECASE,
)


def imported_modules(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def frameworks_in_operators(root: Path) -> Iterator[str]:
    for path in sorted([*root.glob("core/**/*.*"), *root.glob("bindings/*.*")]):
        for match in NATIVE_USE.finditer(path.read_text()):
            yield f"{path} uses a framework: {match[0]}"
    package = root / "python" / "polykern"
    for path in sorted([*package.glob("ops/**/*.py"), *package.glob("layers/*.py")]):
        has_arrays = path.stem in ("reference", "cases") or path.parent.name == "layers"
        allowed = {"numpy"} if has_arrays else set()
        for module in imported_modules(path):
            if (FRAMEWORKS - allowed) & set(module.split(".")):
                yield f"{path} imports a framework: {module}"


def operators_in_shims(root: Path) -> Iterator[str]:
    package = root / "python" / "polykern"
    families = [path.parent.name for path in package.glob("ops/*/__init__.py")]
    name = re.compile(rf"(?<![a-z])({'|'.join(families)})(?![a-z])", re.IGNORECASE)
    for path in sorted(root.glob("native/**/*.*")):
        for match in name.finditer(path.read_text()):
            yield f"{path} names an operator: {match[0]}"
    for shim in ("torch", "paddle", "oneflow", "_arrays"):
        # nn.py is no shim, but the face of the layers.
        for path in sorted(set(package.glob(f"{shim}/*.py")) - {package / shim / "nn.py"}):
            for match in name.finditer(path.read_text()):
                yield f"{path} names an operator: {match[0]}"


def back_ends_in_runtime(root: Path) -> Iterator[str]:
    for path in sorted(root.glob("core/src/runtime/*.*")):
        for match in re.finditer(r'#include "(cpu|gpu|gemm|ops)/.*', path.read_text()):
            yield f"{path} rests on code that rests on it: {match[0]}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    faults = [
        *frameworks_in_operators(root),
        *operators_in_shims(root),
        *back_ends_in_runtime(root),
    ]
    print("\n".join(faults) or "The layering rules hold.")
    sys.exit(1 if faults else 0)
