"""Compiles the adapters in `native/`, which need the installed framework's headers."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from polykern import _native

_PACKAGE = Path(_native.__file__).parent
SOURCES = _PACKAGE / "native"


class BuildError(RuntimeError):
    """An adapter is needed, and can't be compiled here."""


class Adapter:
    """One framework's adapter.

    Args:
        framework: Its folder in `native/`.
        version: Tells apart the builds of the framework that need adapters of their own.
        flags: Gives the compiler's arguments, and may put files in the scratch folder it is given.
    """

    def __init__(
        self, framework: str, version: str, flags: Callable[[Path], Sequence[str]]
    ) -> None:
        self._framework, self._version, self._flags = framework, version, flags

    @cached_property
    def path(self) -> Path:
        """The library holds no paths, so a cache can be copied to a machine with no compiler."""
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        cache = Path(os.environ.get("POLYKERN_CACHE_DIR") or Path(home, "polykern")).absolute()
        sources = sorted([*SOURCES.glob("*.h"), *(SOURCES / self._framework).rglob("*.*")])
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
        system = [platform.machine(), "".join(platform.libc_ver())]
        parts = [self._framework, self._version, "polykern", _native.version, *system, digest]
        return cache / f"{'-'.join(parts)}.so"

    def build(self) -> Path:
        """Compiles it unless the cache has it. Other processes wait for the first."""
        if self.path.exists():
            return self.path
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if not shutil.which(compiler[0]):
            raise self._error(f"the compiler {compiler[0]} was not found. Install g++, or set CXX")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self.path.exists():
                    self._compile(compiler)
        except OSError as error:
            raise self._error(f"{error}. Set POLYKERN_CACHE_DIR to a writable folder") from None
        return self.path

    def _compile(self, compiler: list[str]) -> None:
        print(f"polykern: compiling {self.path}, once. This takes some seconds.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            library = Path(scratch, self.path.name)
            command: list[Any] = [
                *(*compiler, "-std=c++17", "-O1", "-DNDEBUG", "-w", "-shared", "-fPIC"),
                *("-o", library, SOURCES / self._framework / "adapter.cpp"),
                *("-I", _PACKAGE / "include", "-I", _PACKAGE / "include/polykern/external"),
                *self._flags(Path(scratch)),
                *_PACKAGE.glob("lib/libpolykern.so.*"),
            ]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if run.returncode:
                raise self._error(f"{compiler[0]} failed:\n{run.stderr[-2000:]}\nSet CXX to a g++")
            library.replace(self.path)

    def _error(self, problem: str) -> BuildError:
        return BuildError(
            f"polykern: graphs and saved models need an adapter for {self._framework}, but "
            f"{problem}. Or run `python -m polykern build-native` on a machine like this one, and "
            f"copy its result to {self.path}. Eager calls need no adapter."
        )
