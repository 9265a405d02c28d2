from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, compiled, require_close
from polykern.ops.glu import reference


def _plain(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _setup(rows: int, width: int, device: str) -> Setup:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [
        torch.randn(rows, width, device=device, dtype=dtype, requires_grad=True) for _ in range(2)
    ]
    ours = partial(pk.glu, *inputs)

    def check() -> None:
        out, last = ours(), [array(x[-2:]) for x in inputs]
        grads = torch.autograd.grad(out, inputs, grad := torch.randn_like(out))
        require_close("out", out[-2:], reference.glu(*last), dtype)
        for got, (name, expected) in zip(
            grads, reference.glu_grads(array(grad[-2:]), *last).items(), strict=True
        ):
            require_close(name, got[-2:], expected, dtype)

    peers: dict[str, Callable[[], Run]] = {"torch": lambda: partial(_plain, *inputs)}
    if device == "cuda":
        peers["torch.compile"] = partial(compiled, _plain, *inputs)
    return Setup(ours, check, peers, [3 * inputs[0].nbytes, 8 * inputs[0].nbytes], inputs)


WORKLOADS = [
    Workload(f"glu {rows}×{width}", device, partial(_setup, rows, width))
    for device, rows, width in [("cuda", 16384, 14336), ("cuda", 65521, 768), ("cpu", 1024, 14336)]
]
