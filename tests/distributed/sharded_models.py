"""Accelerated models under DDP and FSDP2, against the plain ones on the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from helpers.small_models import error, small_model
from polykern.models import accelerate


def with_ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def with_fsdp2(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(x):
    """torch's own `full_tensor` crashes with gloo on a GPU."""
    if not hasattr(x, "to_local"):
        return x
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, x.to_local().cpu())
    return torch.cat(shards).to(x.device)


def assert_same_gradients(ours, theirs):
    for (name, got), expected in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert error(whole(got.grad), expected.grad) < 1e-4, name


def check_language_models(device):
    for name in ("rwkv", "qwen3_moe", "kimi_linear"):
        plain = small_model(name, device)
        ids = torch.randint(2, 96, (2 * dist.get_world_size(), 19), device=device)
        plain(ids, labels=ids, use_cache=False).loss.backward()
        own = ids.split(2)[dist.get_rank()]
        for wrap in (with_ddp, with_fsdp2):
            model = small_model(name, device)
            accelerate(model)
            wrapped = wrap(model, device)
            for _ in range(2):
                model.zero_grad()
                outputs = wrapped(own, labels=own, use_cache=False)
                outputs.loss.backward()
                assert not outputs.logits.values_if_any
            assert_same_gradients(model, plain)


def check_sync_batch_norm_layers(device):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()).to(device)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    assert accelerate(model).swapped == {"1": "batch_norm"}
    x = torch.randn(3 * dist.get_world_size(), 5, device=device)
    plain(x).square().mean().backward()
    (model(x.split(3)[dist.get_rank()]).square().sum() / 6 / len(x)).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
