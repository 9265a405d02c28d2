"""The distributed operators on shards, against the float64 references on the whole."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist

import polykern as pk
import polykern.distributed
from helpers.common import case_named
from polykern._check.case import Case
from polykern._check.compare import measure, misses
from polykern._check.drivers import TorchDriver
from polykern.distributed._ranks import Ranks
from polykern.ops.attention import cases as attention
from polykern.ops.batch_norm import cases as batch_norm
from polykern.ops.kda import cases as kda
from polykern.ops.wkv import cases as wkv

# Each rank's part of an axis, for up to four ranks.
SHARINGS = [(1, 1, 1, 1), (5, 1, 9, 2), (0, 3, 0, 4), (2, 0, 1, 0)]


class Shared(torch.autograd.Function):
    """A tensor that every rank has, whose gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class Joined(torch.autograd.Function):
    """The sum of the ranks' tensors, in a loss that they all compute."""

    @staticmethod
    def forward(ctx, x, group):
        x = x.contiguous().clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def own_range(size, sharing, group):
    ranks = Ranks("test", group)
    ends = [0, *itertools.accumulate(sharing[: ranks.size])] if ranks.size > 1 else [0, 1]
    return [size * end // ends[-1] for end in ends[ranks.rank : ranks.rank + 2]]


def on_shards(function, axes, sharing, group, like, **arguments):
    """Calls `function` on this rank's part of the arguments in `axes`, and joins its results."""
    whole = dict(arguments)
    for name, x in whole.items():
        if torch.is_tensor(x) and x.requires_grad:
            x = arguments[name] = Shared.apply(x, group)
        if name in axes:
            begin, end = own_range(x.shape[axes[name]], sharing, group)
            arguments[name] = x.narrow(axes[name], begin, end - begin)

    results, size = function(**arguments, group=group), whole[like].shape[axes[like]]
    begin, end = own_range(size, sharing, group)
    for name, x in results.items():
        if name in axes:
            x = torch.nn.functional.pad(x.movedim(axes[name], -1), (begin, size - end))
            results[name] = Joined.apply(x.movedim(-1, axes[name]), group)
        elif x.requires_grad:  # Every rank has all of it, and one rank's loss counts.
            results[name] = Joined.apply(x * (dist.get_rank(group) == 0), group)
    return results


def assert_right(cases, device, function, axes, like, group=None):
    for case in cases:
        case = case_named(case) if isinstance(case, str) else case
        for dtype, sharing in [*(("float32", x) for x in SHARINGS), ("bfloat16", SHARINGS[1])]:
            run = partial(on_shards, function, axes(case), sharing, group, like)
            missed = misses(measure(case, dtype, TorchDriver(device), run), dtype)
            assert not missed, (str(case), dtype, sharing, missed)


OFFSETS = (0, 0, 5, 5, 25, 26, 80, 80, 93)
BOUNDS = ((0, 100), (17, 100), (0, 30), (50, 50), (60, 70))


def check_wkv(device, group=None):
    builders = [
        wkv.inputs(2, 100, 9),
        wkv.inputs(3, 100, 9, state=True, edit=wkv._empty_some_states),
        wkv.inputs(2, 100, 9, state=True, edit=wkv._total_decay),
        wkv.inputs(5, 100, 9, state=True, valid=BOUNDS, edit=wkv._poison_padding),
        wkv.inputs(100, 9, state=True, cu_seqlens=OFFSETS, edit=wkv._poison_padding),
        wkv.inputs(1, 100, 9, cu_seqlens=(0, 100), decay=(-6, -3)),
        wkv.inputs(100, 9, cu_seqlens=(0,)),
    ]
    assert_right(
        [Case(wkv.WKV, str(number), build) for number, build in enumerate(builders)],
        device,
        lambda **arguments: pk.distributed.wkv(**arguments)._asdict(),
        lambda case: dict.fromkeys(("k", "v", "y"), -2),
        "k",
        group,
    )


def check_kda(device):
    small = partial(kda.inputs, heads=(1, 2), sizes=(16, 8), gate_shift=-5)
    builders = [
        small(2, 100, state=False),
        small(2, 100, gate="softplus"),
        small(2, 100, per_head=True, gate_shift=4),
        small(5, 100, valid=BOUNDS, edits=[kda._poison_padding]),
        small(100, cu_seqlens=OFFSETS, edits=[kda._poison_padding]),
        small(1, 100, cu_seqlens=(0, 100), state=False),
    ]

    def axes(case):
        q = case.build(case.generator("inputs"))["q"]
        return dict.fromkeys(("q", "k", "v", "g", "beta", "out"), q.ndim - 3)

    def with_state(**arguments):
        return pk.distributed.kda(**arguments, output_final_state=True)._asdict()

    cases = [Case(kda.KDA, str(number), build) for number, build in enumerate(builders)]
    assert_right(cases, device, with_state, axes, "q")
    alone = [Case(kda._UNIFORM, "no state", builders[0])]
    assert_right(alone, device, lambda **x: {"out": pk.distributed.kda(**x).out}, axes, "q")


def check_attention(device):
    builders = [
        attention.inputs(
            2, 30, 45, heads, (8, 16), causal=True, alibi_slopes=attention._slopes(heads[0])
        )
        for heads in [(8, 4), (6, 1), (3, 3), (1, 1)]
    ]
    cases = [Case(attention.ATTENTION, str(number), build) for number, build in enumerate(builders)]
    assert_right(
        [*cases, "attention-added mask", "attention-padded", "attention-packed"],
        device,
        lambda **arguments: pk.distributed.attention(**arguments, return_lse=True)._asdict(),
        lambda case: dict.fromkeys(("q", "k", "v", "out"), -3) | {"lse": -1},
        "q",
    )


def check_that_heads_on_different_ranks_drop_differently(device):
    x = torch.ones(1, 20, max(dist.get_world_size(), 2), 4, device=device)
    out = pk.distributed.attention(x, x, x, dropout=0.5, seed=3)
    assert torch.equal(out, pk.distributed.attention(x, x, x, dropout=0.5, seed=3))
    assert not torch.equal(out[:, :, 0], out[:, :, 1])


def check_batch_norm(device):
    def run(x, running_mean=None, running_var=None, **options):
        running = [None if old is None else old.clone() for old in (running_mean, running_var)]
        return batch_norm._named(pk.distributed.batch_norm(x, *running, **options), *running)

    builders = [
        batch_norm.inputs(17, 6, 5, 3),
        batch_norm.inputs(17, 5, 6, channel_axis=-1, without=batch_norm._ALL),
        batch_norm.inputs(17, 6, training=False),
    ]
    cases = [Case(batch_norm.BATCH_NORM, str(n), build) for n, build in enumerate(builders)]
    assert_right(cases, device, run, lambda case: {"x": 0, "y": 0}, "x")


def run_experts(y, offsets, matrices):
    """As a user's loop might: an expert without tokens is left out of the graph."""
    runs = zip(y.split(offsets.diff().tolist()), matrices, strict=True)
    results = [(rows @ matrix).tanh() for rows, matrix in runs if len(rows)]
    return torch.cat(results) if results else y.new_zeros((0, matrices.shape[-1]))


def check_experts(device):
    def sharded(x, experts, weights, matrices, group):
        y, offsets, route = pk.distributed.moe_dispatch(x, experts, 7)
        own = matrices.split(Ranks("test", None).shares(7))[dist.get_rank()]
        out = pk.distributed.moe_combine(run_experts(y, offsets, own), weights, route)
        return {"out": out + 0 * matrices.sum()}

    axes = dict.fromkeys(("x", "experts", "weights", "out"), 0)
    # With only the first expert in use, the other ranks receive no tokens.
    for used, sharing, x_learns in itertools.product((7, 1), SHARINGS, (True, False)):
        torch.manual_seed(used)
        x, weights, matrices, grad = (
            torch.randn(shape, device=device) for shape in [(40, 8), (40, 3), (7, 8, 5), (40, 5)]
        )
        leaves = [leaf.requires_grad_() for leaf in [weights, matrices] + [x] * x_learns]
        experts = torch.randint(-1, used, (40, 3), device=device)
        y, rows, offsets = pk.moe_permute(x, experts, 7)
        whole = pk.moe_combine(run_experts(y[: offsets[-1]], offsets, matrices), weights, rows)
        expected = whole, *torch.autograd.grad(whole, leaves, grad)
        arguments = {"x": x, "experts": experts, "weights": weights, "matrices": matrices}
        out = on_shards(sharded, axes, sharing, None, "x", **arguments)["out"]
        out.backward(grad)
        torch.testing.assert_close((out, *(leaf.grad for leaf in leaves)), expected)


def check_the_expert_layer(device):
    def sharded(x, experts, weights, group, **stacks):
        shares = Ranks("test", None).shares(7)[::-1]
        own = {name: stack.split(shares)[dist.get_rank()] for name, stack in stacks.items()}
        return {"out": pk.distributed.moe_experts(x, experts, weights, **own, limit=2.0)}

    axes = dict.fromkeys(("x", "experts", "weights", "out"), 0)
    shapes = {"x": (40, 8), "weights": (40, 3), "gate_up": (7, 10, 8), "down": (7, 8, 5)}
    # With only the first expert in use, the other ranks receive no tokens.
    for used, sharing, x_learns in itertools.product((7, 1), SHARINGS, (True, False)):
        torch.manual_seed(used)
        floats = {
            name: (torch.randn(shape, device=device) / 2).requires_grad_(x_learns or name != "x")
            for name, shape in (shapes | {"down_bias": (7, 8)}).items()
        }
        leaves = [leaf for leaf in floats.values() if leaf.requires_grad]
        experts, grad = torch.randint(-1, used, (40, 3)).to(device), torch.randn(40, 8).to(device)
        whole = pk.moe_experts(experts=experts, **floats, limit=2.0)
        expected = whole, *torch.autograd.grad(whole, leaves, grad)
        out = on_shards(sharded, axes, sharing, None, "x", experts=experts, **floats)["out"]
        out.backward(grad)
        torch.testing.assert_close((out, *(leaf.grad for leaf in leaves)), expected)

    # One rank's mistake must not leave the others waiting.
    experts[0, 0] = 7 if dist.get_rank() == 0 else 0
    with pytest.raises(ValueError, match=r"moe_experts: experts must .* 7 experts, .* on rank 0"):
        sharded(experts=experts, group=None, **floats)


def check_groups(device):
    if dist.get_world_size() == 1:
        return
    groups = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    check_wkv(device, groups[dist.get_rank() % 2])
    x = torch.ones(1, 4, 2, 8, device=device)
    with pytest.raises(ValueError, match="attention: group must include this rank"):
        pk.distributed.attention(x, x, x, group=groups[1 - dist.get_rank() % 2])
