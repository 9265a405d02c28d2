from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, compiled, require_close
from polykern.ops.norm import reference


def _plain(centered: bool, x: Tensor, weight: Tensor, extra: dict[str, Tensor]) -> Any:
    x = x + extra["residual"] if "residual" in extra else x
    normalise = (
        partial(functional.layer_norm, bias=extra.get("bias")) if centered else functional.rms_norm
    )
    y = normalise(x, weight.shape, weight, eps=1e-6)
    y = y * functional.silu(extra["gate"]) if "gate" in extra else y
    return (y, x) if "residual" in extra else y


def _setup(shape: tuple[int, ...], given: str, device: str) -> Setup:
    dtype, centered = torch.bfloat16 if device == "cuda" else torch.float32, given == "bias"
    x, weight, other = (
        torch.randn(size, device=device, dtype=dtype, requires_grad=True)
        for size in (shape, shape[-1], shape[-1] if centered else shape)
    )
    extra = {given: other} if given else {}
    ours = partial(pk.layer_norm if centered else pk.rms_norm, x, weight, eps=1e-6, **extra)

    def check() -> None:
        y = ours()[0] if given == "residual" else ours()
        (grad_x,) = torch.autograd.grad(y, x, grad_y := torch.randn_like(y))
        options = {name: array(t if centered else t[-2:]) for name, t in extra.items()}
        options |= {"x": array(x[-2:]), "weight": array(weight)}
        expected = reference.norm(**options, eps=1e-6, centered=centered)["y"]
        grads = reference.norm_grads(array(grad_y[-2:]), 0, **options, eps=1e-6, centered=centered)
        require_close("y", y[-2:], expected, dtype)
        require_close("x", grad_x[-2:], grads["x"], dtype)

    peers: dict[str, Callable[[], Run]] = {
        "torch": lambda: partial(_plain, centered, x, weight, extra)
    }
    if device == "cuda":
        peers["torch.compile"] = partial(compiled, _plain, centered, x, weight, extra)
    passes = {"residual": (4, 8), "gate": (3, 8)}.get(given, (2, 5))
    return Setup(
        ours, check, peers, [count * x.nbytes for count in passes], [x, weight, *extra.values()]
    )


_NAMES = {
    "": "rms_norm {}",
    "residual": "rms_norm {}, residual",
    "gate": "rms_norm {}, gated",
    "bias": "layer_norm {}",
}

WORKLOADS = [
    Workload(_NAMES[given].format("×".join(map(str, shape))), device, partial(_setup, shape, given))
    for device, shape, given in [
        ("cuda", (16384, 4096), ""),
        ("cuda", (16384, 4096), "residual"),
        ("cuda", (16384, 32, 128), "gate"),
        ("cuda", (20011, 2880), ""),
        ("cuda", (16384, 4096), "bias"),
        ("cpu", (2048, 4096), ""),
        ("cpu", (2048, 4096), "residual"),
        ("cpu", (2048, 32, 128), "gate"),
        ("cpu", (2048, 4096), "bias"),
    ]
]
