from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern.ops.causal_conv1d import reference


def _setup(shape: tuple[int, int, int], device: str) -> Setup:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, weight = (
        torch.randn(size, device=device, dtype=dtype, requires_grad=True)
        for size in (shape, (shape[2], 4))
    )

    def ours() -> Tensor:
        return pk.causal_conv1d(x, weight, activation="silu").y

    def theirs() -> Tensor:
        sums = functional.conv1d(x.mT, weight[:, None], padding=3, groups=shape[2])
        return functional.silu(sums[..., : shape[1]]).mT

    def fla() -> Run:
        from fla.modules.causal_conv1d import causal_conv1d

        return lambda: causal_conv1d(x, weight, activation="silu")[0]

    def check() -> None:
        """Channels are independent, so the last two stand for all."""
        y, last = ours(), (array(x[..., -2:]), array(weight[-2:]))
        grad_x, grad_weight = torch.autograd.grad(y, (x, weight), grad := torch.randn_like(y))
        expected, state = reference.causal_conv1d(*last, activation="silu")
        grads = reference.causal_conv1d_grads(
            array(grad[..., -2:]), 0 * state, *last, activation="silu"
        )
        require_close("y", y[..., -2:], expected, dtype)
        require_close("x", grad_x[..., -2:], grads["x"], dtype)
        require_close("weight", grad_weight[-2:], grads["weight"], dtype)

    peers: dict[str, Callable[[], Run]] = {"torch": lambda: theirs}
    if device == "cuda":
        peers["fla"] = fla
    return Setup(ours, check, peers, [2 * x.nbytes, 5 * x.nbytes], [x, weight])


WORKLOADS = [
    Workload(f"causal_conv1d {'×'.join(map(str, shape))}", device, partial(_setup, shape))
    for device, shape in [
        ("cuda", (4, 4096, 4096)),
        ("cuda", (3, 2003, 12288)),
        ("cpu", (1, 2048, 4096)),
    ]
]
