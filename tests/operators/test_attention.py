import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import polykern as pk
from families import kernels_for
from helpers.common import arguments_of
from polykern._check.case import Case
from polykern._check.compare import expected, measure
from polykern._check.drivers import TorchDriver
from polykern.ops.attention import cases as attention


def in_torch(q, k, v, causal=False, mask=None):
    """For cases in which top left and bottom right agree."""
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    out = scaled_dot_product_attention(*heads_first, mask, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"sizes": (256, 256)}, {"sizes": (32, 32), "spread": 20}],
    ids=str,
)
def test_errors_are_at_most_twice_torchs(options, dtype, device):
    case = Case(
        attention.ATTENTION, "square", attention.inputs(2, 200, 200, **options), unused=["lse"]
    )
    lse, driver = torch.tensor(expected(case, dtype).outputs["lse"]), TorchDriver(device)
    theirs = measure(case, dtype, driver, lambda **given: {"out": in_torch(**given), "lse": lse})
    for kernel in kernels_for(case, device, dtype):
        with pk.use_kernel(kernel):
            ours = measure(case, dtype, driver)
        for result in ("out", "grad q", "grad k", "grad v"):
            assert ours[result] <= 2 * theirs[result], (kernel, result)


def kept_weights(dropout, **options):
    """With equal scores and one-hot values, the output is the mask."""
    q, v = torch.zeros(2, 256, 4, 8), torch.eye(256)[None, :, None].expand(2, -1, 4, -1)
    return pk.attention(q, q, v, dropout=dropout, **options) * 256


def test_dropout_keeps_the_right_share_independently(cpu):
    weights = kept_weights(0.25, seed=1)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 0.75])
    noise = weights - 1
    assert noise.mean().abs() < 4e-3
    for other in (kept_weights(0.25, seed=2) - 1, *(noise.roll(1, axis) for axis in range(4))):
        assert (noise * other).mean().abs() < 3e-3


def test_a_seed_may_be_an_int_or_a_tensor(cpu):
    masks = [kept_weights(0.5, seed=seed) for seed in (9, torch.tensor(9), torch.tensor([9]).int())]
    assert torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])


def test_dropout_follows_the_frameworks_generator(cpu):
    masks = []
    for _ in range(2):
        torch.manual_seed(0)
        masks += [kept_weights(0.5), kept_weights(0.5)]
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])

    q = torch.randn(2, 20, 2, 8, requires_grad=True)
    grads = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        torch.manual_seed(1)
        out = wrap(lambda x: pk.attention(x, x, x, dropout=0.5).sin(), q)
        grads += torch.autograd.grad(out.sum(), q)
    assert torch.equal(*grads)


def test_compiles_for_dynamic_lengths_with_dropout(cpu):
    def step(x, dropout):
        q, k, v = x.transpose(2, 3)
        return pk.attention(q, k, v, causal=True, window=(50, None), dropout=dropout)

    torch._dynamo.reset()
    compiled = torch.compile(lambda x: (step(x, 0.0), step(x, 0.5)), fullgraph=True, dynamic=True)
    for length in (128, 196, 257):
        x = torch.randn(3, 2, 4, length, 8, requires_grad=True)
        with torch.compiler.set_stance("default" if length == 128 else "fail_on_recompile"):
            (out, dropped), (_, dropped_again) = compiled(x), compiled(x)
        results = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in (out, step(x, 0.0))]
        torch.testing.assert_close(*results)
        assert not torch.equal(dropped, dropped_again)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_huge_logits_pick_the_best_key(dtype, device):
    arguments = arguments_of("attention-plain", TorchDriver(device), dtype, needs_grad=True)
    q, k, v = (arguments[name] for name in "qkv")
    out = pk.attention(q, k, v, scale=1e30)
    best = torch.einsum("bihd,bjhd->bihj", q.double(), k.double().repeat_interleave(2, 2)).argmax(
        -1
    )
    picked = v.repeat_interleave(2, 2).gather(1, best[..., None].expand_as(q))
    torch.testing.assert_close(
        (out, *torch.autograd.grad(out.sum(), v)), (picked, *torch.autograd.grad(picked.sum(), v))
    )


@pytest.mark.parametrize("group", [1, 4, 7])
def test_huge_logits_of_one_query_give_weights_that_sum_to_one(group, cpu):
    q, k = torch.randn(3, 1, 2 * group, 100), torch.randn(3, 500, 2, 100)
    v = torch.randn_like(k, requires_grad=True)
    pk.attention(q, k, v, scale=1e30).sum().backward()
    assert torch.equal(v.grad.sum(1), torch.full((3, 2, 100), float(group)))


def test_a_full_cache_is_refused_before_any_row_is_written(cpu):
    q, cache = torch.ones(2, 1, 1, 8), torch.zeros(2, 2, 4, 1, 8)
    with pytest.raises(ValueError, match="cache_seqlens must leave room for 1 new tokens among 4"):
        pk.attention_decode(q, *cache, torch.tensor([0, 4]), k=q, v=q)
    assert not cache.any()


def test_a_graph_draws_new_dropout_at_each_replay(gpu):
    q = torch.randn(1, 100, 2, 32, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = pk.attention(q, q, q, dropout=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_the_gradient_of_a_sum_stays_on_the_fastest_kernel(gpu):
    q = torch.randn(2, 300, 4, 64, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    with pk.use_kernel(pk.explain(pk.attention, q, q, q).kernel):
        out = pk.attention(q, q, q, deterministic=True)
        whole = torch.autograd.grad(out, q, torch.ones_like(out), retain_graph=True)
        assert torch.equal(*torch.autograd.grad(out.sum(), q), *whole)


def test_a_gpu_refuses_more_positions_than_it_can_count(gpu):
    q = torch.ones(1, 1, 1, 8, device=gpu)
    k = q.expand(1, 2**31, 1, 8)
    with pytest.raises(ValueError, match="k must give a key head at most 1000000000 positions"):
        pk.attention(q, k, k)
