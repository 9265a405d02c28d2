from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern.ops.rope import reference


def _plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotate(q), rotate(k)


def _setup(
    batch: int,
    length: int,
    device: str,
    heads: tuple[int, int] = (32, 8),
    width: int = 128,
    tables: bool = True,
) -> Setup:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k = (torch.randn(batch, length, count, width, device=device, dtype=dtype) for count in heads)
    rates = 10000.0 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = (torch.arange(length, device=device)[:, None] * rates).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def ours() -> Tensor:
        return pk.rope(q, k, cos=cos, sin=sin) if tables else pk.rope(q, k)

    def check() -> None:
        options = {"cos": array(cos), "sin": array(sin)} if tables else {}
        for name, x, y in zip("qk", (q, k), ours(), strict=True):
            require_close(name, y[-1], reference.rope(array(x[-1]), **options), dtype)

    def liger() -> Run:
        from liger_kernel.ops.rope import LigerRopeFunction

        copies = [x.clone().transpose(1, 2) for x in (q, k)]
        tables = cos[None], sin[None]
        return lambda: LigerRopeFunction.apply(*copies, *tables)

    def compiled() -> Run:
        return partial(torch.compile(_plain, dynamic=False), q, k, cos, sin)

    peers: dict[str, Callable[[], Run]] = {"Liger (in place)": liger, "torch.compile": compiled}
    if device == "cpu":
        peers = {
            "plain torch": lambda: partial(_plain, q, k, cos, sin),
            "a fresh copy": lambda: lambda: (q.clone(), k.clone()),
        }
    return Setup(ours, check, peers if tables else {}, [2 * (q.nbytes + k.nbytes)])


def _tiny(device: str) -> Setup:
    x, table = torch.randn(1, 1, 2, 64, device=device), torch.randn(1, 64, device=device)

    def ours() -> Tensor:
        return pk.rope(x, cos=table, sin=table)

    def check() -> None:
        require_close(
            "x", ours(), reference.rope(array(x), cos=array(table), sin=array(table)), x.dtype
        )

    return Setup(ours, check, {"torch.add": lambda: lambda: torch.add(x, x)})


WORKLOADS = [
    Workload("rope 4×4096 tokens, 32+8 heads of 128", "cuda", partial(_setup, 4, 4096)),
    Workload("the same, generated angles", "cuda", partial(_setup, 4, 4096, tables=False)),
    Workload(
        "rope 15×4099 tokens, 14+2 heads of 64",
        "cuda",
        partial(_setup, 15, 4099, heads=(14, 2), width=64),
    ),
    Workload("rope 64×1 tokens, 32+8 heads of 128", "cuda", partial(_setup, 64, 1)),
    Workload("rope 1×2048 tokens, 32+8 heads of 128", "cpu", partial(_setup, 1, 2048)),
    Workload("one rope call on 128 elements", "cpu", _tiny),
]
