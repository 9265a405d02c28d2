"""Whether KDA's gates would overflow the chunked kernels of other libraries.

Those split exp(G_i - G_j) around a chunk's first row, so one factor reaches exp(sum of |g|) over
the chunk's later steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polykern._arguments import check_numbers, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Array, Call, Tensor
from polykern.ops import kda
from polykern.ops.kda.reference import kda_log_decay

CHUNK_SIZES = (16, 32, 64, 128)
# The largest exponent that each can hold.
_LIMITS = {
    "float32/bfloat16": math.log(np.finfo(np.float32).max),
    "float16": math.log(np.finfo(np.float16).max),
}
_FUNCTION = "kda_gate_report"


@dataclass(frozen=True)
class GateReport:
    """Statistics of the log decay g. It prints as a table.

    Attributes:
        mean_abs: The mean of |g| over steps and channels.
        max_abs: The largest |g|.
        max_chunk_sum: By chunk size, the largest sum of |g| over a chunk's steps after its first.
        lower_bound: The least g that the gate can give, if that is known.
    """

    mean_abs: float
    max_abs: float
    max_chunk_sum: dict[int, float]
    lower_bound: float | None = None

    def __str__(self) -> str:
        heading = f"|g| a step: mean {self.mean_abs:.4g}, largest {self.max_abs:.4g}"
        return f"{heading}\n{table(list(self.max_chunk_sum), self.lower_bound, self.max_chunk_sum)}"


def table(
    chunk_sizes: Sequence[int], lower_bound: float | None, sums: dict[int, float] | None = None
) -> str:
    """Without `sums`, it holds only what needs no measurement."""
    rows = [["chunk", "dtype", "mean |g| that overflows"]]
    if lower_bound is not None:
        rows[0].append(f"bound {lower_bound:g} reaches it")
    if sums is not None:
        rows[0] += ["largest chunk sum", "headroom"]
    for size in chunk_sizes:
        for dtype, limit in _LIMITS.items():
            row = [str(size), dtype, f"{limit / (size - 1):.3g}"]
            if lower_bound is not None:
                row.append("yes" if -lower_bound * (size - 1) > limit else "no")
            if sums is not None:
                room = limit - sums[size]
                row += [f"{sums[size]:.4g}", "OVERFLOW" if room < 0 else f"{room:.3g}"]
            rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def check_options(chunk_sizes: Sequence[int], lower_bound: float | None) -> None:
    if not isinstance(chunk_sizes, Sequence) or not all(
        isinstance(size, int | np.integer) and size >= 2 for size in chunk_sizes
    ):
        raise ValueError(f"{_FUNCTION}: chunk_sizes must be ints of 2 or more, got {chunk_sizes!r}")
    check_numbers(_FUNCTION, lower_bound=0 if lower_bound is None else lower_bound)
    if lower_bound is not None and not lower_bound <= 0:
        raise ValueError(f"{_FUNCTION}: lower_bound must be at most 0, got {lower_bound}")


def kda_gate_report(
    g: Tensor,
    chunk_sizes: Sequence[int] = CHUNK_SIZES,
    *,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
    gate: str = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> GateReport:
    """Measures how near `g` comes to overflowing other libraries' kernels. It waits for the GPU.

    The arguments are those of `kda`, except that `lower_bound` may come with any gate. Chunks are
    counted from each sequence's start. With `cu_seqlens`, a `g` of three axes is `[1,total,HV]` if
    its first has size 1, and otherwise `[total,HV,K]`.
    """
    kda.gate_number(_FUNCTION, gate)
    check_options(chunk_sizes, lower_bound)
    if gate == "sigmoid" and lower_bound is None:
        raise ValueError(f"{_FUNCTION}: lower_bound must be given when gate is 'sigmoid', got None")
    gates = _on_host("g", g)
    if cu_seqlens is not None and (gates.ndim == 2 or (gates.ndim == 3 and len(gates) != 1)):
        gates = gates[None]
    if gates.ndim not in (3, 4) or (cu_seqlens is not None and len(gates) != 1):
        raise wrong_shape(_FUNCTION, "g", "[B,T,HV,K] or [B,T,HV], in one row if packed", g)
    gates = gates if gates.ndim == 4 else gates[..., None]
    log_rates = _parameter("A_log", A_log, gates.shape[2:3], gate)
    biases = _parameter("dt_bias", dt_bias, gates.shape[2:], gate)

    total, count, largest = 0.0, 0, np.zeros(1 + len(chunk_sizes))
    for row, begin, end in _sequences(gates, cu_seqlens, valid):
        for head in range(gates.shape[2] if gates[row, begin:end].size else 0):
            raw = gates[row, begin:end, head, None].astype(np.float64)
            size = np.abs(kda_log_decay(raw, gate, log_rates[head], biases[head], lower_bound)[0])
            total, count = total + size.sum(), count + size.size
            largest = np.maximum(largest, [size.max(), *(_most_in(size, c) for c in chunk_sizes)])
    sums = dict(zip(map(int, chunk_sizes), largest[1:].tolist(), strict=True))
    return GateReport(float(total / max(count, 1)), float(largest[0]), sums, lower_bound)


@contextmanager
def record_kda_gates(chunk_sizes: Sequence[int] = CHUNK_SIZES) -> Iterator[list[GateReport]]:
    """Yields a list that gains a report at each eager `kda` call in the block, on any thread."""
    check_options(chunk_sizes, None)
    reports: list[GateReport] = []

    def observe(call: Call) -> None:
        names = ("cu_seqlens", "valid", "A_log", "dt_bias", "lower_bound")
        options = {name: getattr(call, name) for name in names}
        g = _on_host("g", call.g)
        g = g if len(call.q.shape) == 4 else g[None]
        reports.append(kda_gate_report(g, chunk_sizes, gate=kda.GATES[call.gate], **options))

    kda.observers.append(observe)
    try:
        yield reports
    finally:
        kda.observers.remove(observe)


def _most_in(size: Array, chunk_size: int) -> float:
    later = size.copy()
    later[::chunk_size] = 0
    return float(np.add.reduceat(later, np.arange(0, len(size), chunk_size)).max())


def _on_host(name: str, tensor: Tensor, integers: bool = False) -> Array:
    shim = find_shim(_FUNCTION, name, tensor)
    dtype = shim.dtype(tensor)
    if ("int" if integers else "float") not in dtype:
        expected = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{_FUNCTION}: {name} must hold {expected}, got {dtype}")
    return shim.to_host(shim.cast(tensor, "float32") if dtype == "bfloat16" else tensor)


def _parameter(name: str, tensor: Tensor | None, shape: tuple[int, ...], gate: str) -> Array:
    if tensor is None:
        return np.zeros(shape)
    if gate == "log":
        raise ValueError(f"{_FUNCTION}: {name} must be None when gate is 'log', got a tensor")
    values = _on_host(name, tensor)
    if values.size != math.prod(shape):
        raise ValueError(
            f"{_FUNCTION}: {name} must have {math.prod(shape)} elements, got {values.size}"
        )
    return values.reshape(shape).astype(np.float64)


def _sequences(
    gates: Array, cu_seqlens: Tensor | None, valid: Tensor | None
) -> list[tuple[int, int, int]]:
    """Each one's row, first step and end."""
    rows, length = gates.shape[:2]
    if cu_seqlens is None and valid is None:
        return [(row, 0, length) for row in range(rows)]
    if cu_seqlens is not None and valid is not None:
        raise ValueError(f"{_FUNCTION}: valid must be None when cu_seqlens is given, got a tensor")
    name, tensor = ("valid", valid) if cu_seqlens is None else ("cu_seqlens", cu_seqlens)
    indices = _on_host(name, tensor, integers=True)
    if name == "valid" and indices.shape == (rows, 2):
        spans = [(row, begin, end) for row, (begin, end) in enumerate(indices.tolist())]
    elif name == "cu_seqlens" and indices.ndim == 1:
        spans = [(0, begin, end) for begin, end in pairwise(indices.tolist())]
    else:
        raise wrong_shape(_FUNCTION, name, "[B,2]" if name == "valid" else "[N+1]", tensor)
    for _, begin, end in spans:
        if not 0 <= begin <= end <= length:
            raise ValueError(
                f"{_FUNCTION}: {name} must hold 0 <= first <= end <= {length}, got ({begin}, {end})"
            )
    return spans
