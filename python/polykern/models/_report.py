"""What a change to a model did, and how to take it back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable


class Report:
    """Prints as a summary.

    Attributes:
        swapped: By module name, the operators that it now runs, such as "rope, attention".
        skipped: By module name, why one that looked suitable was left. A swapped layer that leaves
            a call to its own code adds its reason then.
        bytes_before: The size of the parameters and buffers before `quantize` or `dequantize`.
        bytes_after: Their size after it. Both are None for `accelerate`.
    """

    def __init__(self) -> None:
        self.swapped: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.bytes_before: int | None = None
        self.bytes_after: int | None = None
        self._undo: list[Callable[[], object]] = []

    def undo(self) -> None:
        """Puts the model back as it was. A second call does nothing."""
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def __str__(self) -> str:
        lines = []
        for verb, modules in (("swapped", self.swapped), ("skipped", self.skipped)):
            for what, count in Counter(modules.values()).items():
                first = next(name for name in modules if modules[name] == what) or "the model"
                others = f" and {count - 1} more" * (count > 1)
                lines.append(f"{verb} {first}{others}: {what}")
        if lines and self.bytes_after is not None:
            lines.append(f"{self.bytes_before:,} bytes before, {self.bytes_after:,} after")
        return "\n".join(lines) or "nothing to swap"

    __repr__ = __str__

    def _swap(self, name: str, operator: str) -> None:
        self.swapped[name] = ", ".join(filter(None, [self.swapped.get(name), operator]))

    def _skip(self, name: str, reason: str) -> None:
        self.skipped[name] = "; ".join(filter(None, [self.skipped.get(name), reason]))
