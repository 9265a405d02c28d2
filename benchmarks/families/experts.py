from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import grouped_mm, silu

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, compiled, require_close
from polykern.ops.experts import reference
from polykern.ops.routing import reference as routing

Size = tuple[int, int, int, int, int]  # S, D, F, E and k.


def _with_grouped_mm(
    x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    chosen, order = experts.flatten().sort(stable=True)
    numbers = torch.arange(len(down), dtype=chosen.dtype, device=x.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
    gate, up = grouped_mm(x[order // experts.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    y = grouped_mm(silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return (y.unflatten(0, experts.shape) * weights[..., None].to(y.dtype)).sum(1)


def _layer(size: Size, dtype: torch.dtype, bits: int | None, trains: bool, device: str) -> Setup:
    tokens, channels, width, count, k = size
    x = torch.randn(tokens, channels, device=device, dtype=dtype)
    weights, experts = pk.moe_route(torch.randn(tokens, count, device=device), k, normalize=True)
    floats = {
        name: x.new_empty(count, rows, columns).normal_(std=columns**-0.5)
        for name, rows, columns in (("gate_up", 2 * width, channels), ("down", channels, width))
    }
    stacks = dict(floats)
    for name in floats if bits else ():
        flat = floats[name].flatten(0, 1)
        stored = pk.quantize_weight(flat, bits=bits or 8, group_size=128 if bits == 4 else None)
        stacks[name], stacks[f"{name}_scale"] = (t.unflatten(0, (count, -1)) for t in stored)
    leaves = [t.requires_grad_() for t in (x, weights, *floats.values()) if trains]
    ours = partial(pk.moe_experts, x, experts, weights, **stacks)

    def check() -> None:
        """The last token stands for all, and needs only its own experts."""
        own = {name: stack[experts[-1]].detach() for name, stack in stacks.items()}
        arrays = {n: array(t) if t.is_floating_point() else t.cpu().numpy() for n, t in own.items()}
        choices = torch.arange(k)[None].numpy()
        expected = reference.moe_experts(
            array(x[-1:]), array(weights[-1:]), experts=choices, **arrays
        )
        require_close("out", ours()[-1:], expected, dtype)

    arguments = x, experts, weights, *floats.values()
    peers: dict[str, Callable[[], Run]] = {"torch": lambda: partial(_with_grouped_mm, *arguments)}
    if device == "cuda":
        peers["torch.compile"] = partial(compiled, _with_grouped_mm, *arguments)
    chosen = len(experts.unique()) * sum(stack[0].nbytes for stack in stacks.values())
    return Setup(ours, check, peers, [] if trains else [chosen], leaves)


def _plain_route(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    ranked = (scores + bias).unflatten(1, (8, -1))
    worst = ranked.topk(2).values.sum(2).topk(4, largest=False).indices
    is_closed = torch.zeros_like(ranked[..., 0], dtype=torch.bool).scatter(1, worst, True)
    experts = ranked.masked_fill(is_closed[..., None], -torch.inf).flatten(1).topk(8).indices
    weights = scores.gather(1, experts)
    return weights / weights.sum(1, keepdim=True), experts


def _route(tokens: int, device: str) -> Setup:
    logits, bias = torch.randn(tokens, 256, device=device), torch.randn(256, device=device) / 10
    options: dict[str, Any] = {
        "scoring": "sigmoid",
        "groups": 8,
        "top_groups": 4,
        "normalize": True,
    }
    ours = partial(pk.moe_route, logits.requires_grad_(), 8, bias=bias, **options)

    def check() -> None:
        expected = routing.moe_route(array(logits[:64]), 8, bias=array(bias), **options)[0]
        require_close("weights", ours().weights[:64], expected, logits.dtype)

    return Setup(ours, check, {"torch": lambda: partial(_plain_route, logits, bias)}, [], [logits])


def _workload(device: str, size: Size, dtype: torch.dtype, bits: int | None = None) -> Workload:
    name = "moe_experts S {}, D {}, F {}, E {}, k {}".format(*size)
    name += f", {str(dtype).removeprefix('torch.')}" * (device == "cpu") + f", w{bits}" * bool(bits)
    return Workload(name, device, partial(_layer, size, dtype, bits, size[0] > 64))


_QWEN3 = (2048, 768, 128, 8)
_SMALL_QWEN3 = (2048, 768, 32, 4)

WORKLOADS = [
    _workload("cuda", (16384, *_QWEN3), torch.bfloat16),
    _workload("cuda", (8192, 2304, 1024, 256, 8), torch.bfloat16),
    *(
        _workload("cuda", (tokens, *_QWEN3), torch.bfloat16, bits)
        for bits in (None, 8, 4)
        for tokens in (1, 64)
    ),
    *(
        _workload("cpu", (tokens, *_SMALL_QWEN3), dtype)
        for tokens in (1024, 16, 1)
        for dtype in (torch.float32, torch.bfloat16)
    ),
    *(_workload("cpu", (1, *_SMALL_QWEN3), torch.bfloat16, bits) for bits in (8, 4)),
    *(
        Workload("moe_route S 8192, E 256 in 8 groups, k 8", device, partial(_route, 8192))
        for device in ("cuda", "cpu")
    ),
]
