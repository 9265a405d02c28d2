"""Draws the README's chart from the GPU table of docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path

_ROWS = {
    "kda 1×8192×96, strong": "KDA",
    "attention causal, 4×4096, 32/8 heads of 128": "Attention",
    "a8w8_linear 4096×4096×4096": "a8w8 linear",
    "wkv 8×4096×2048": "wkv",
    "rope 4×4096 tokens, 32+8 heads of 128": "RoPE",
    "moe_dispatch S 8192, E 64, D 4096, k 8": "MoE dispatch",
    "moe_combine S 8192, E 64, D 4096, k 8": "MoE combine",
    "batch_norm 128×256×56×56": "Batch norm",
}


def _first_number(text: str) -> float:
    return float(re.findall(r"[\d.,]+", text)[0].replace(",", ""))


def draw(table: str, path: Path) -> None:
    """Takes each row's forward time, its fastest peer's and its floor."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    cells = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    by_name = {row[0]: row[1:] for row in cells if row[0] in _ROWS and "×)" in row[2]}
    names = [name for name in _ROWS if name in by_name]
    figure = Figure(figsize=(8, 0.9 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(names):
        ours, peers, floor = by_name[name]
        timed = re.findall(r"(?:^|; )([^;]+?) ([\d.,]+)(?: / [\d.,]+)? \([\d.]+×", peers)
        theirs, peer = min((_first_number(time), peer) for peer, time in timed)
        for offset, time, colour, label, who in (
            (-0.2, theirs, "#b8bec6", "fastest peer timed", peer),
            (0.2, _first_number(ours), "#1f6feb", "polykern", "polykern"),
        ):
            bar = axes.barh(place + offset, time / theirs, 0.38, color=colour, label=label)
            axes.bar_label(bar, [f"{who} {time:,.0f} µs"], padding=3, fontsize=8)
        least = _first_number(floor) / theirs
        axes.vlines(least, place - 0.39, place + 0.39, "black", label="floor: the memory traffic")
    axes.set(yticks=range(len(names)), yticklabels=[_ROWS[name] for name in names], xlim=(0, 1.3))
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
    axes.set_title(f"Forward time on an {table.partition(';')[0]}. Shorter is faster.", fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    legend = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
