from __future__ import annotations

from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern import reference


def _in_torch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Run:
    def run() -> Tensor:
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    return run


def _setup(length: int, heads: tuple[int, int], size: int, causal: bool, device: str) -> Setup:
    q, k, v = inputs = [
        torch.randn(1, length, count, size, device=device, requires_grad=True)
        for count in (*heads, heads[1])
    ]

    def ours() -> Tensor:
        return pk.attention(q, k, v, causal=causal)

    def check() -> None:
        """The last key head and its queries."""
        out, group = ours(), heads[0] // heads[1]
        grad_out = torch.randn_like(out)
        got = [out, *torch.autograd.grad(out, inputs, grad_out)]
        arrays = [array(x[:, :, -n:]) for x, n in zip(inputs, (group, 1, 1), strict=True)]
        expected, lse = reference.attention(*arrays, causal=causal)
        by_out = array(grad_out[:, :, -group:])
        grads = reference.attention_grads(by_out, lse * 0, *arrays, causal=causal)
        for name, a, b in zip(("out", *"qkv"), got, (expected, *grads), strict=True):
            require_close(name, a[:, :, -b.shape[2] :], b, q.dtype)

    moved = 2 * (q.nbytes + k.nbytes)
    return Setup(
        ours, check, {"torch": partial(_in_torch, q, k, v, causal)}, [moved, 3 * moved], inputs
    )


def _decode(rows: int, length: int, device: str) -> Setup:
    q = torch.randn(rows, 1, 32, 128, device=device)
    k, v = torch.randn(2, rows, length, 8, 128, device=device)
    lengths = torch.full((rows,), length, device=device)

    def ours() -> Tensor:
        return pk.attention_decode(q, k, v, lengths)

    def check() -> None:
        expected, _ = reference.attention(
            *(array(x[-1:, :, -n:]) for x, n in ((q, 4), (k, 1), (v, 1)))
        )
        require_close("out", ours()[-1:, :, -4:], expected, q.dtype)

    return Setup(ours, check, {"torch": partial(_in_torch, q, k, v, False)}, [2 * k.nbytes])


WORKLOADS = [
    Workload(
        "attention causal, S 2048, 16/4 heads of 64",
        "cpu",
        partial(_setup, 2048, (16, 4), 64, True),
    ),
    Workload(
        "attention unmasked, S 1500, 6 heads of 128",
        "cpu",
        partial(_setup, 1500, (6, 6), 128, False),
    ),
    Workload("attention_decode 4×4096, 32/8 heads of 128", "cpu", partial(_decode, 4, 4096)),
]
