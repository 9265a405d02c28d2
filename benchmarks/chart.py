"""Draws the README's chart from the GPU tables of docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

_ROWS = {
    "kda 1×8192×96, strong": "KDA",
    "attention causal, 4×4096, 32/8 heads of 128": "Attention",
    "rms_norm 16384×4096, residual": "Add and RMS norm",
    "a8w8_linear 4096×4096×4096": "a8w8 linear",
    "wkv 8×4096×2048": "wkv",
    "rope 4×4096 tokens, 32+8 heads of 128": "RoPE",
    "moe_dispatch S 8192, E 64, D 4096, k 8": "MoE dispatch",
    "moe_combine S 8192, E 64, D 4096, k 8": "MoE combine",
    "batch_norm 128×256×56×56": "Batch norm",
}


class _Pair(NamedTuple):
    name: str
    ours: float
    theirs: float
    peer: str


def _first_number(text: str) -> float:
    return float(re.findall(r"[\d.,]+", text)[0].replace(",", ""))


def _cells(table: str) -> list[list[str]]:
    return [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]


def _steps(table: str) -> list[_Pair]:
    (_, _, *stacks), *rows = _cells(table)
    pairs = []
    for name, ours, *others in rows:
        # A stack that was not run may be the fastest.
        has_all = all(x[0].isdigit() or x == "out of memory" for x in others)
        timed = [
            (_first_number(x), stack)
            for x, stack in zip(others, stacks, strict=True)
            if x[0].isdigit()
        ]
        pairs += [_Pair(name, _first_number(ours), *min(timed))] if timed and has_all else []
    return pairs


def _operators(table: str) -> list[_Pair]:
    by_name = {row[0]: row[1:3] for row in _cells(table) if row[0] in _ROWS and "×)" in row[2]}
    pairs = []
    for name in filter(by_name.__contains__, _ROWS):
        ours, peers = by_name[name]
        timed = re.findall(r"(?:^|; )([^;]+?) ([\d.,]+)(?: / [\d.,]+)? \([\d.]+×", peers)
        pairs.append(
            _Pair(
                _ROWS[name],
                _first_number(ours),
                *min((_first_number(x), peer) for peer, x in timed),
            )
        )
    return pairs


def _panel(axes: Any, title: str, pairs: list[_Pair], unit: str) -> None:
    for place, pair in enumerate(pairs):
        for offset, time, colour, who in (
            (-0.2, pair.theirs, "#b8bec6", pair.peer),
            (0.2, pair.ours, "#1f6feb", "polykern"),
        ):
            bar = axes.barh(place + offset, time / pair.theirs, 0.38, color=colour)
            axes.bar_label(bar, [f"{who} {time:,.0f} {unit}"], padding=3, fontsize=8)
    axes.set(
        yticks=range(len(pairs)), yticklabels=[x.name for x in pairs], xticks=[], xlim=(0, 1.45)
    )
    axes.set_title(title, fontsize=10, loc="left")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(steps: str, operators: str, path: Path) -> None:
    """Sets each of our times beside that of the fastest peer that was timed."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    whole, parts = _steps(steps), _operators(operators)
    figure = Figure(figsize=(8, 0.9 + 0.42 * (len(whole) + len(parts))), layout="constrained")
    above, below = figure.subplots(2, height_ratios=[len(whole) or 1, len(parts) or 1])
    _panel(
        above, f"Training steps on an {steps.partition(';')[0]}. Shorter is faster.", whole, "ms"
    )
    _panel(below, "Operators' forward passes", parts, "µs")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
