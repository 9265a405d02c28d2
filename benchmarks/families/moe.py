from __future__ import annotations

from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern.ops.moe import reference

Size = tuple[int, int, int, int]  # S, E, D and k.


def _plain_dispatch(x: Tensor, gates: Tensor, k: int) -> tuple[Tensor, ...]:
    weights, experts = gates.topk(k)
    order = experts.flatten().argsort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return x.index_select(0, order // k), weights, rows.view(-1, k)


def _plain_combine(y: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    chosen = y.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return torch.bmm(weights.to(y.dtype)[:, None], chosen)[:, 0]


def _compiled_combine(y: Tensor, weights: Tensor, rows: Tensor) -> Run:
    def combine(y: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        return (y[rows] * weights[..., None]).sum(1).to(y.dtype)

    return partial(torch.compile(combine, dynamic=False), y, weights, rows)


def _inputs(size: Size, device: str) -> tuple[Tensor, Tensor]:
    tokens, experts, width, _ = size
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x = torch.randn(tokens, width, device=device, dtype=dtype)
    return x.requires_grad_(), torch.randn(tokens, experts, device=device).requires_grad_()


def _check(x: Tensor, gates: Tensor, k: int, capacity: int | None = None) -> None:
    """Columns are independent, so a few stand for all."""
    y, weights, rows, offsets, experts = pk.moe_dispatch(x, gates, k, capacity=capacity)
    columns = slice(None, None, max(1, x.shape[1] // 8))
    expected = reference.moe_dispatch(array(x[:, columns]), array(gates), k, capacity=capacity)
    got = (y[:, columns], weights, rows, offsets, experts)
    for name, a, b in zip(
        ("y", "weights", "rows", "offsets", "experts"), got, expected, strict=True
    ):
        require_close(name, a, b, x.dtype)
    out = pk.moe_combine(y, weights, rows)[:, columns]
    require_close("out", out, reference.moe_combine(*expected[:3]), x.dtype)


def _dispatch(size: Size, device: str, capacity: int | None = None) -> Setup:
    (x, gates), k = _inputs(size, device), size[3]
    rows = len(x) * k if capacity is None else size[1] * capacity
    moved = x.nbytes + gates.nbytes + rows * x[0].nbytes
    return Setup(
        lambda: pk.moe_dispatch(x, gates, k, capacity=capacity),
        partial(_check, x, gates, k, capacity),
        {} if capacity else {"torch": lambda: partial(_plain_dispatch, x, gates, k)},
        [moved, 2 * moved],
        (x, gates),
    )


def _combine(size: Size, device: str) -> Setup:
    (x, gates), k = _inputs(size, device), size[3]
    y, weights, rows = (t.detach() for t in pk.moe_dispatch(x, gates, k)[:3])
    arguments = y.requires_grad_(), weights.requires_grad_(), rows
    return Setup(
        partial(pk.moe_combine, *arguments),
        partial(_check, x, gates, k),
        {
            "torch": lambda: partial(_plain_combine, *arguments),
            "torch.compile": partial(_compiled_combine, *arguments),
        },
        [x.nbytes + y.nbytes, 2 * x.nbytes + 3 * y.nbytes],
        (y, weights),
    )


def _both(size: Size, device: str) -> Setup:
    (x, gates), k = _inputs(size, device), size[3]
    return Setup(
        lambda: pk.moe_combine(*pk.moe_dispatch(x, gates, k)[:3]),
        partial(_check, x, gates, k),
        {"torch": lambda: lambda: _plain_combine(*_plain_dispatch(x, gates, k))},
        [2 * (k + 1) * x.nbytes, 5 * (k + 1) * x.nbytes],
        (x, gates),
    )


def _named(function: str, size: Size) -> str:
    return "{} S {}, E {}, D {}, k {}".format(function, *size)


_SIZES = [(8192, 64, 128, 4), (8192, 64, 4096, 8), (16384, 256, 7168, 8), (9001, 60, 2880, 6)]

WORKLOADS = [
    *(
        Workload(_named(function, size), "cuda", partial(setup, size))
        for size in _SIZES
        for function, setup in (("moe_dispatch", _dispatch), ("moe_combine", _combine))
    ),
    Workload(
        _named("moe_dispatch", _SIZES[1]) + ", capacity 1024",
        "cuda",
        partial(_dispatch, _SIZES[1], capacity=1024),
    ),
    Workload(
        _named("moe_dispatch + moe_combine", (4096, 64, 1024, 4)),
        "cpu",
        partial(_both, (4096, 64, 1024, 4)),
    ),
]
