from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern.ops.attention import reference

_BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
_CHECKED_QUERIES = 512


class _Shape(NamedTuple):
    rows: int
    length: int
    heads: int
    key_heads: int
    size: int
    causal: bool = True

    def __str__(self) -> str:
        kind = "causal" if self.causal else "unmasked"
        return (
            f"{kind}, {self.rows}×{self.length}, {self.heads}/{self.key_heads} heads of {self.size}"
        )


def _in_torch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Callable[[], Run]]:
    def run() -> Tensor:
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    def on(back_end: SDPBackend) -> Run:
        def run_there() -> Tensor:
            with sdpa_kernel(back_end):
                return run()

        return run_there

    if not q.is_cuda:
        return {"torch": lambda: run}
    return {name: partial(on, back_end) for name, back_end in _BACK_ENDS.items()}


def _random(device: str, *shape: int) -> Tensor:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return torch.randn(shape, device=device, dtype=dtype)


def _setup(
    shape: _Shape, device: str, kernel: str | None = None, deterministic: bool = False
) -> Setup:
    q, k, v = inputs = [
        _random(device, shape.rows, shape.length, count, shape.size).requires_grad_()
        for count in (shape.heads, shape.key_heads, shape.key_heads)
    ]

    def ours() -> Tensor:
        return pk.attention(q, k, v, causal=shape.causal, deterministic=deterministic)

    def check() -> None:
        """The last row's last key head, with a gradient for its last queries alone."""
        out, group = ours(), shape.heads // shape.key_heads
        grad_out = torch.randn_like(out)
        grad_out[:, :-_CHECKED_QUERIES] = 0
        got = [out, *torch.autograd.grad(out, inputs, grad_out)]
        last_q, by_out = (array(x[-1:, -_CHECKED_QUERIES:, -group:]) for x in (q, grad_out))
        arrays = [last_q, *(array(x[-1:, :, -1:]) for x in (k, v))]
        expected, lse = reference.attention(*arrays, causal=shape.causal)
        grads = reference.attention_grads(by_out, lse * 0, *arrays, causal=shape.causal)
        for name, a, b in zip(("out", *"qkv"), got, (expected, *grads), strict=True):
            require_close(name, a[-1:, -b.shape[1] :, -b.shape[2] :], b, q.dtype)

    moved = 2 * (q.nbytes + k.nbytes)
    return Setup(ours, check, _in_torch(q, k, v, shape.causal), [moved, 3 * moved], inputs, kernel)


def _decode(rows: int, length: int, device: str, page: int | None = None) -> Setup:
    q, (k, v) = _random(device, rows, 1, 32, 128), _random(device, 2, rows, length, 8, 128)
    lengths = torch.full((rows,), length, device=device)
    caches, table = [k, v], None
    if page:
        order = torch.randperm(rows * length // page, device=device)
        caches = [x.view(-1, page, 8, 128)[order] for x in caches]
        table = order.argsort().view(rows, -1)

    def ours() -> Tensor:
        return pk.attention_decode(q, caches[0], caches[1], lengths, block_table=table)

    def check() -> None:
        expected, _ = reference.attention(
            *(array(x[-1:, :, -n:]) for x, n in ((q, 4), (k, 1), (v, 1)))
        )
        require_close("out", ours()[-1:, :, -4:], expected, q.dtype)

    return Setup(ours, check, _in_torch(q, k, v, False), [2 * k.nbytes])


_ON_GPU = [
    _Shape(4, 4096, 32, 8, 128),
    _Shape(1, 16384, 16, 16, 128),
    _Shape(4, 4096, 16, 16, 128, causal=False),
    _Shape(16, 1024, 32, 32, 64),
]
_ON_CPU = [_Shape(1, 2048, 16, 4, 64), _Shape(1, 1500, 6, 6, 128, causal=False)]

WORKLOADS = [
    *(Workload(f"attention {x}", "cuda", partial(_setup, x)) for x in _ON_GPU),
    Workload(
        f"attention {_ON_GPU[0]}, deterministic",
        "cuda",
        partial(_setup, _ON_GPU[0], deterministic=True),
    ),
    *(
        Workload(
            f"attention {x}, `gpu_portable`", "cuda", partial(_setup, x, kernel="gpu_portable")
        )
        for x in _ON_GPU
    ),
    Workload(
        "attention causal, 4×4096, 8/4 heads of 256",
        "cuda",
        partial(_setup, _Shape(4, 4096, 8, 4, 256)),
    ),
    Workload("attention_decode 32×8192, 32/8 heads of 128", "cuda", partial(_decode, 32, 8192)),
    Workload("attention_decode 32×8192, pages of 16", "cuda", partial(_decode, 32, 8192, page=16)),
    Workload("attention_decode 1×65536, 32/8 heads of 128", "cuda", partial(_decode, 1, 65536)),
    *(Workload(f"attention {x}", "cpu", partial(_setup, x)) for x in _ON_CPU),
    Workload("attention_decode 4×4096, 32/8 heads of 128", "cpu", partial(_decode, 4, 4096)),
]
