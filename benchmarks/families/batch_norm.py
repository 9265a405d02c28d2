from __future__ import annotations

from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Setup, Tensor, Workload, array, require_close
from polykern.ops.batch_norm import reference


def _setup(shape: tuple[int, ...], channels_last: bool, device: str) -> Setup:
    dtype = torch.float16 if device == "cuda" else torch.float32
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
    weight, bias, mean, variance = (torch.rand(shape[1], device=device) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    arguments = x, mean, variance, weight, bias
    ours = partial(pk.batch_norm, *arguments, training=True)

    def check() -> None:
        """Channels are independent, so the last two stand for all."""

        def part(tensor: Tensor) -> Tensor:
            return tensor[-2:] if tensor.ndim == 1 else tensor[:, -2:]

        y, grad_y = ours(), torch.randn_like(x)
        got = [y, *torch.autograd.grad(y, inputs, grad_y)]
        parts = [array(part(tensor)) for tensor in arguments]
        expected = reference.batch_norm(*parts, training=True)[0]
        grads = reference.batch_norm_grads(array(part(grad_y)), *parts[:4], training=True)
        for name, a, b in zip(("y", "x", "weight", "bias"), got, (expected, *grads), strict=True):
            require_close(name, part(a), b, dtype)

    theirs = partial(torch.nn.functional.batch_norm, *arguments, training=True)
    return Setup(ours, check, {"torch": lambda: theirs}, [3 * x.nbytes, 8 * x.nbytes], inputs)


WORKLOADS = [
    Workload(
        f"batch_norm {'×'.join(map(str, shape))}{', channels last' * channels_last}",
        device,
        partial(_setup, shape, channels_last),
    )
    for device, shape, channels_last in [
        ("cuda", (128, 256, 56, 56), False),
        ("cuda", (128, 256, 56, 56), True),
        ("cuda", (128, 64, 112, 112), False),
        ("cuda", (100, 200, 65, 65), False),
        ("cuda", (100, 200, 65, 65), True),
        ("cuda", (512, 2048, 7, 7), False),
        ("cpu", (32, 64, 56, 56), False),
        ("cpu", (32, 64, 56, 56), True),
    ]
]
