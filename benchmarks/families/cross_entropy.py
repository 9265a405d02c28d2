from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, compiled, require_close
from polykern.ops.cross_entropy import reference


def _plain(labels: Tensor, x: Tensor, weight: Tensor | None = None) -> Tensor:
    return functional.cross_entropy(
        (x if weight is None else functional.linear(x, weight)).float(), labels
    )


def _setup(tokens: int, width: int | None, classes: int, device: str) -> Setup:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [torch.randn(tokens, width or classes, device=device, dtype=dtype)]
    if width:
        inputs.append(torch.randn(classes, width, device=device, dtype=dtype) / width**0.5)
    inputs = [x.requires_grad_() for x in inputs]
    labels = torch.randint(classes, (tokens,), device=device)
    function: Callable[..., Tensor] = pk.linear_cross_entropy if width else pk.cross_entropy

    def check() -> None:
        logits = (
            functional.linear(inputs[0][-2:].double(), inputs[1].double())
            if width
            else inputs[0][-2:]
        )
        expected = reference.cross_entropy(
            array(logits), labels[-2:].cpu().numpy(), reduction="none"
        )
        require_close("loss", function(*inputs, labels, reduction="none")[-2:], expected, dtype)

    def liger() -> Run:
        from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as Function

        # Its default chunks are far smaller and slower.
        share = -(-classes * 4096 // inputs[0].numel())
        call = inspect.signature(Function.forward).bind(
            None, *inputs, labels, chunk_mem_const=share
        )
        call.apply_defaults()
        return lambda: Function.apply(*call.args[1:])[0]

    peers: dict[str, Callable[[], Run]] = {"torch": lambda: partial(_plain, labels, *inputs)}
    if device == "cuda":
        peers["torch.compile"] = partial(compiled, _plain, labels, *inputs)
    if device == "cuda" and width:
        peers["Liger, 4,096 rows at a time"] = liger
    least = [] if width else [inputs[0].nbytes, 3 * inputs[0].nbytes]
    return Setup(partial(function, *inputs, labels), check, peers, least, inputs)


WORKLOADS = [
    Workload(
        f"linear_cross_entropy {tokens}×{width}×{classes}"
        if width
        else f"cross_entropy {tokens}×{classes}",
        device,
        partial(_setup, tokens, width, classes),
    )
    for device, tokens, width, classes in [
        ("cuda", 8192, None, 50257),
        ("cuda", 16384, 2048, 151936),
        ("cpu", 512, None, 50257),
        ("cpu", 1024, 576, 49152),
    ]
]
