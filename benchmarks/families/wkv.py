from __future__ import annotations

from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Workload, array, require_close
from polykern.ops.wkv import reference


def _setup(
    shape: tuple[int, int, int],
    device: str,
    dtype: torch.dtype = torch.float32,
    sequences: int | None = None,
    backward: bool = True,
) -> Setup:
    batch, length, channels = shape
    decay, first = torch.rand(channels, device=device) * 8 - 6, torch.randn(channels, device=device)
    k, v = (torch.randn(shape, device=device, dtype=dtype) for _ in range(2))
    inputs = [x.requires_grad_() for x in (decay, first, k, v)]
    offsets = None
    if sequences:
        cuts = torch.randint(length, (sequences - 1,)).sort().values.tolist()
        offsets = torch.tensor([0, *cuts, length], device=device)

    def ours() -> torch.Tensor:
        return pk.wkv(*inputs, cu_seqlens=offsets).y

    def check() -> None:
        """Channels and rows are independent, so some channels of the last row stand for all."""
        y, grad_y = ours(), torch.zeros_like(k)
        grad_y[-1].normal_()
        got = [y, *torch.autograd.grad(y, inputs, grad_y)]

        def part(x: torch.Tensor) -> torch.Tensor:
            return (x[-1:] if x.ndim == 3 else x)[..., :: max(1, channels // 16)]

        parts, cu_seqlens = (
            [array(part(x)) for x in inputs],
            offsets if offsets is None else offsets.cpu().numpy(),
        )
        expected, state = reference.wkv(*parts[:4], cu_seqlens=cu_seqlens)
        grads = reference.wkv_grads(
            array(part(grad_y)), state * 0, *parts[:4], cu_seqlens=cu_seqlens
        )
        for name, a, b in zip(
            ("y", "decay", "first", "k", "v"), got, (expected, *grads), strict=False
        ):
            require_close(name, part(a), b, dtype)

    def fla() -> Run:
        from fla.ops.rwkv4 import fused_recurrent_rwkv4

        state = torch.zeros(batch, 3, 1, channels, device=device)
        state[:, 2] = -1e38
        return lambda: fused_recurrent_rwkv4(*inputs, state)[0]

    def transformers() -> Run:
        from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

        return lambda: rwkv_linear_attention_cpu(*inputs)[0]

    peers = {"transformers": transformers} if device == "cpu" else {"fla": fla}
    comparable = dtype == torch.float32 and not sequences
    return Setup(
        ours,
        check,
        peers if comparable else {},
        [3 * k.nbytes, 8 * k.nbytes],
        inputs if backward else (),
    )


WORKLOADS = [
    Workload("wkv 8×1024×768", "cuda", partial(_setup, (8, 1024, 768))),
    Workload("wkv 8×4096×2048", "cuda", partial(_setup, (8, 4096, 2048))),
    Workload("wkv 1×16384×2048", "cuda", partial(_setup, (1, 16384, 2048))),
    Workload("wkv 7×4099×2000", "cuda", partial(_setup, (7, 4099, 2000))),
    Workload(
        "wkv 32768×2048, packed in 100", "cuda", partial(_setup, (1, 32768, 2048), sequences=100)
    ),
    Workload(
        "wkv 8×4096×2048, bfloat16", "cuda", partial(_setup, (8, 4096, 2048), dtype=torch.bfloat16)
    ),
    Workload("wkv 4×1024×768", "cpu", partial(_setup, (4, 1024, 768), backward=False)),
    Workload("wkv 4096×768, packed in 20", "cpu", partial(_setup, (1, 4096, 768), sequences=20)),
]
