"""Each distributed operator, beside its result in one process.

torchrun --standalone --nproc-per-node 2 examples/many_ranks.py
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

import polykern as pk
import polykern.distributed

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_device("cuda")
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)  # Every rank makes the whole input here, to have something to compare with.


def own(x: torch.Tensor, axis: int = 1) -> torch.Tensor:
    return x.tensor_split(ranks, axis)[rank]


def compare(name: str, shard: torch.Tensor, whole: torch.Tensor, axis: int = 1) -> None:
    torch.testing.assert_close(shard, own(whole, axis), rtol=1e-4, atol=1e-4)
    print(f"rank {rank}: {name} gives {list(shard.shape)} of {list(whole.shape)}", flush=True)


q, k, v, g = torch.randn(4, 1, 301, 4, 32)
out = pk.distributed.attention(own(q), own(k), own(v), causal=True)
compare("attention", out, pk.attention(q, k, v, causal=True))

tokens = (q, k, v, g, torch.rand(1, 301, 4))
out, _ = pk.distributed.kda(*map(own, tokens), l2norm=True, gate="softplus")
compare("kda", out, pk.kda(*tokens, l2norm=True, gate="softplus").out)

(decay, first), keys, values = torch.randn(2, 128), k.flatten(2), v.flatten(2)
out, _ = pk.distributed.wkv(decay, first, own(keys), own(values))
compare("wkv", out, pk.wkv(decay, first, keys, values).y)

x = torch.randn(50, 16)
out = pk.distributed.batch_norm(own(x, 0), None, None, training=True)
compare("batch_norm", out, pk.batch_norm(x, None, None, training=True), 0)

gate_up, down = torch.randn(2 * ranks, 48, 16) / 4, torch.randn(2 * ranks, 16, 24) / 4
weights, experts = pk.moe_route(torch.randn(50, 2 * ranks), 2)
layer = x, experts, weights, gate_up, down
out = pk.distributed.moe_experts(*(own(part, 0) for part in layer))
compare("moe", out, pk.moe_experts(*layer), 0)

dist.destroy_process_group()
