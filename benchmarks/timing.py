"""Medians, in seconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.workload import Run, Tensor


def time_runs(runs: Sequence[Run], device: str) -> list[float]:
    if device == "cpu":
        return _time_on_cpu(runs)
    from triton.testing import do_bench

    def median(run: Run) -> float:
        # Dense products lower the clock, which must not be charged to the run after them.
        time.sleep(0.15)
        return float(do_bench(run, warmup=5, rep=30, return_mode="median")) * 1e-3

    # A training step wakes torch's backward thread once, not once for each operator.
    with torch.autograd.set_multithreading_enabled(False):
        # A short call is bound by the host, whose speed drifts, so here too the runs take turns.
        turns = [[median(run) for run in runs] for _ in range(5)]
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def _time_on_cpu(runs: Sequence[Run]) -> list[float]:
    """In turns, since a shared CPU's speed drifts and the ratios should not."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(9):
        for run, seconds in zip(runs, samples, strict=True):
            # Without AVX-512, some of torch's bfloat16 and int8 products take minutes.
            if sum(seconds) > 10:
                continue
            run()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.05:
                batch = calls + 1  # Doubling keeps the clock's own cost out of short calls.
                for _ in range(batch):
                    run()
                calls += batch
            seconds.append(elapsed / calls)
    return [statistics.median(seconds) for seconds in samples]


def with_backward(run: Run, inputs: Sequence[Tensor]) -> Run:
    def tracked() -> list[Tensor]:
        outputs = run()
        return [x for x in ([outputs] if torch.is_tensor(outputs) else outputs) if x.requires_grad]

    grads = [torch.randn_like(x) for x in tracked()]
    return lambda: torch.autograd.grad(tracked(), inputs, grads)


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written, a second, in a copy far larger than the caches."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.zeros_like(source)
    return float(2 * source.nbytes / time_runs([lambda: target.copy_(source)], device)[0])
