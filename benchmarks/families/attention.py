from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
    value_size: int | None = None

    def __str__(self) -> str:
        kind = "causal" if self.causal else "unmasked"
        sizes = f"{self.size}/{self.value_size}" if self.value_size else self.size
        return f"{kind}, {self.rows}×{self.length}, {self.heads}/{self.key_heads} heads of {sizes}"


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor = None, dropout: float = 0.0
) -> dict[str, Callable[[], Run]]:
    def run() -> Tensor:
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, mask, dropout, causal, enable_gqa=True).transpose(1, 2)

    def on(back_end: SDPBackend) -> Run:
        def run_there() -> Tensor:
            with sdpa_kernel(back_end):
                return run()

        return run_there

    if not q.is_cuda or mask is not None:
        return {"torch": lambda: run}
    return {name: partial(on, back_end) for name, back_end in _BACK_ENDS.items()}


def _random(device: str, *shape: int, option: str = "") -> Tensor:
    dtype = torch.float32 if device == "cpu" and option != "bfloat16" else torch.bfloat16
    return torch.randn(shape, device=device, dtype=dtype)


def _options(name: str, shape: _Shape, device: str) -> dict[str, Any]:
    if name == "masked":
        return {"mask": torch.rand(shape.rows, 1, shape.length, shape.length, device=device) < 0.5}
    by_head = torch.arange(1.0, 1 + shape.heads, device=device)
    options: dict[str, dict[str, Any]] = {
        "": {},
        "bfloat16": {},
        "deterministic": {"deterministic": True},
        "softcap": {"softcap": 50.0},
        "sinks": {"sinks": by_head.log().requires_grad_()},
        "ALiBi": {"alibi_slopes": 2 ** (-8 * by_head / shape.heads)},
        "dropout": {"dropout": 0.1, "seed": 1},
    }
    return options[name]


def _setup(shape: _Shape, device: str, option: str = "", kernel: str | None = None) -> Setup:
    q, k, v = tokens = [
        _random(device, shape.rows, shape.length, count, size, option=option).requires_grad_()
        for count, size in (
            (shape.heads, shape.size),
            (shape.key_heads, shape.size),
            (shape.key_heads, shape.value_size or shape.size),
        )
    ]
    options = _options(option, shape, device)
    plain = partial(pk.attention, q, k, v, causal=shape.causal)

    def ours() -> Tensor:
        return plain(**options)

    def check() -> None:
        """The first row's first key head, with a gradient for its last queries alone."""
        out, group = ours(), shape.heads // shape.key_heads
        # Dropout's mask follows a query's place.
        last = slice(0 if option == "dropout" else -_CHECKED_QUERIES, None)
        grad_out = torch.zeros_like(out)
        grad_out[:, last].normal_()
        got = dict(zip("qkv", torch.autograd.grad(out, tokens, grad_out), strict=True))
        last_q, by_out = (array(x[:1, last, :group]) for x in (q, grad_out))
        arrays = [last_q, *(array(x[:1, :, :1]) for x in (k, v))]
        own = {"causal": shape.causal, **options}
        for name in {"sinks", "alibi_slopes"} & set(own):
            own[name] = array(own[name][:group])
        if "mask" in own:
            own["mask"] = own["mask"][:1, :, last].cpu().numpy()
        expected, lse = reference.attention(*arrays, **own)
        grads = reference.attention_grads(by_out, lse * 0, *arrays, **own) | {"out": expected}
        for name, a in (got | {"out": out}).items():
            b = grads[name]
            require_close(name, a[:1, -b.shape[1] :, : b.shape[2]], b, q.dtype)

    if option in ("softcap", "sinks", "ALiBi"):
        peers: dict[str, Callable[[], Run]] = {"ours without it": lambda: plain}
    else:
        peers = _in_torch(q, k, v, shape.causal, options.get("mask"), options.get("dropout", 0.0))
    if option or shape not in _ON_GPU:  # One peer is enough, and FA2 lacks some of these.
        peers.pop("FA2", None)
    moved = (q.nbytes + k.nbytes) * (1 + v.shape[-1] / shape.size)
    return Setup(ours, check, peers, [int(moved), int(3 * moved)], tokens, kernel)


def _in_pages(caches: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shuffles `[2,B,S,Hk,D]`, and returns k, v and their table."""
    pages = caches.view(2, -1, page, *caches.shape[-2:])
    order = torch.randperm(pages.shape[1], device=caches.device)
    return pages[0, order], pages[1, order], order.argsort().view(caches.shape[1], -1)


def _serving(
    rows: int, queries: int, keys: int, key_heads: int, page: int | None, packed: bool, device: str
) -> Setup:
    """Beside the nearest call that takes the simplest way."""
    q = _random(device, rows, queries, 32, 128)
    k, v = caches = _random(device, 2, rows, keys, key_heads, 128)
    k_pages, v_pages, table = _in_pages(caches, page) if page else (k, v, None)
    lengths, ends = torch.full((rows,), keys, device=device), torch.arange(rows + 1, device=device)
    decode = partial(pk.attention_decode, k_cache=k_pages, v_cache=v_pages, cache_seqlens=lengths)
    ours: Run = partial(decode, q, block_table=table)
    name, peer = "ours with one token fewer", partial(decode, q[:, 1:], block_table=table)
    if packed:
        given = (k_pages, v_pages) if page else caches.flatten(1, 2)
        offsets = {"cu_seqlens_q": ends * queries, "cu_seqlens_k": ends * keys}
        ours = partial(
            pk.attention, q.flatten(0, 1), *given, causal=True, block_table=table, **offsets
        )
        name, peer = "ours on plain rows", partial(pk.attention, q, k, v, causal=True)

    def check() -> None:
        group, last = 32 // key_heads, slice(-_CHECKED_QUERIES, None)
        arrays = array(q[-1:, last, -group:]), *(array(x[-1:, :, -1:]) for x in (k, v))
        expected, _ = reference.attention(*arrays, causal=True)
        require_close("out", ours().view_as(q)[-1:, last, -group:], expected, q.dtype)

    return Setup(ours, check, {name: lambda: peer}, [2 * (k.nbytes + q.nbytes)])


def _decode(rows: int, length: int, device: str, page: int | None = None) -> Setup:
    q = _random(device, rows, 1, 32, 128)
    k, v = caches = _random(device, 2, rows, length, 8, 128)
    k_pages, v_pages, table = _in_pages(caches, page) if page else (k, v, None)
    lengths = torch.full((rows,), length, device=device)

    def ours() -> Tensor:
        return pk.attention_decode(q, k_pages, v_pages, lengths, block_table=table)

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
_OTHERS = [
    *((_ON_GPU[0], option) for option in ("deterministic", "softcap", "sinks", "ALiBi")),
    (_Shape(16, 1024, 12, 12, 64), "dropout"),
    (_ON_GPU[2], "masked"),
    (_Shape(64, 256, 32, 8, 128), ""),
    (_Shape(4, 4096, 32, 32, 96), ""),
    (_Shape(2, 4096, 32, 32, 192, value_size=128), ""),
    (_Shape(2, 4096, 16, 4, 256), ""),
    (_Shape(4, 4096, 8, 4, 256), ""),
]
_SERVING = {
    "attention_decode 1×65536, 9 tokens, 32/4 heads of 128": (1, 9, 65536, 4, None, False),
    "attention_decode 1×65536, 9 tokens, pages of 16": (1, 9, 65536, 4, 16, False),
    "attention packed, one query on each of 8×8192, 32/8 heads of 128": (8, 1, 8192, 8, None, True),
    "attention causal, 4×4096, 32/8 heads of 128, pages of 16": (4, 4096, 4096, 8, 16, True),
    "attention causal, 4×4096, 32/8 heads of 128, pages of 256": (4, 4096, 4096, 8, 256, True),
}
_ON_CPU = [_Shape(1, 2048, 16, 4, 64), _Shape(1, 1500, 6, 6, 128, causal=False)]
_ON_CPU_IN_BFLOAT16 = _Shape(1, 2048, 16, 4, 128)


def _name(shape: _Shape, option: str) -> str:
    if option == "masked":
        return f"attention {shape}".replace("unmasked", "with a boolean mask")
    return f"attention {shape}, {option}" if option else f"attention {shape}"


WORKLOADS = [
    *(Workload(f"attention {x}", "cuda", partial(_setup, x)) for x in _ON_GPU),
    *(
        Workload(_name(x, option), "cuda", partial(_setup, x, option=option))
        for x, option in _OTHERS
    ),
    *(
        Workload(
            f"attention {x}, `gpu_portable`", "cuda", partial(_setup, x, kernel="gpu_portable")
        )
        for x in _ON_GPU
    ),
    Workload("attention_decode 32×8192, 32/8 heads of 128", "cuda", partial(_decode, 32, 8192)),
    Workload("attention_decode 32×8192, pages of 16", "cuda", partial(_decode, 32, 8192, page=16)),
    Workload("attention_decode 1×65536, 32/8 heads of 128", "cuda", partial(_decode, 1, 65536)),
    *(Workload(name, "cuda", partial(_serving, *sizes)) for name, sizes in _SERVING.items()),
    *(Workload(f"attention {x}", "cpu", partial(_setup, x)) for x in _ON_CPU),
    Workload(
        _name(_ON_CPU_IN_BFLOAT16, "bfloat16"),
        "cpu",
        partial(_setup, _ON_CPU_IN_BFLOAT16, option="bfloat16"),
    ),
    Workload("attention_decode 4×4096, 32/8 heads of 128", "cpu", partial(_decode, 4, 4096)),
]
