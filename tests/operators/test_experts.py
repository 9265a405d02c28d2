import re

import pytest
import torch

import polykern as pk
from helpers.common import arguments_of, case_named
from helpers.guarded import GuardedDriver, stacks_transposed
from polykern._check.compare import measure, misses
from polykern.ops.experts import EXPERTS, cases

FLOATS = ("x", "weights", "gate_up", "down", "gate_up_bias", "down_bias")


@pytest.fixture
def layer(driver):
    return arguments_of(case_named("moe_experts-GPT-OSS"), driver, needs_grad=True)


def grads_of(out, layer, names=FLOATS):
    return torch.autograd.grad(out.square().sum(), [layer[name] for name in names])


@pytest.mark.parametrize("case", cases.CASES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transposed_stacks_match_the_reference(case, dtype, device, memory):
    driver = GuardedDriver(device, memory, [stacks_transposed])
    assert not misses(measure(case, dtype, driver), dtype)


def test_a_gradient_is_laid_out_as_its_stack(layer):
    layer["down"] = layer["down"].detach().mT.contiguous().mT.requires_grad_()
    for name, grad in zip(FLOATS, grads_of(pk.moe_experts(**layer), layer), strict=True):
        assert grad.stride() == layer[name].stride()


def test_only_the_inputs_and_the_preactivation_are_kept(layer):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        pk.moe_experts(**layer)
    others = [x.shape for x in kept if not any(x is given for given in layer.values())]
    assert others == [(*layer["experts"].shape, layer["gate_up"].shape[1])]


@pytest.mark.parametrize("frozen", [("gate_up",), ("down",), ("gate_up", "down")])
def test_a_frozen_stack_costs_no_gradient(frozen, layer, memory):
    others = [name for name in FLOATS if name not in frozen]
    expected = grads_of(pk.moe_experts(**layer), layer, others)
    memory.blocks.clear()
    layer |= {name: layer[name].detach() for name in frozen}
    got = grads_of(pk.moe_experts(**layer), layer, others)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not {size for _, _, size, _ in memory.blocks} & {layer[x].nbytes for x in frozen}


def test_the_gradient_of_a_large_stack_lends_its_memory(gpu):
    """The rows' gradients would take 64 MB beside it."""
    x, gate_up, down = (
        torch.randn(shape, dtype=torch.bfloat16, device=gpu, requires_grad=True)
        for shape in ((2048, 2048), (128, 128, 2048), (128, 2048, 64))
    )
    weights, experts = pk.moe_route(torch.randn(len(x), 128, device=gpu), 8)
    out = pk.moe_experts(x, experts, weights, gate_up, down)
    torch.cuda.reset_peak_memory_stats()
    grads = torch.autograd.grad(out, (x, gate_up, down), x.detach(), retain_graph=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 16 << 20
    assert all(grad.isfinite().all() for grad in grads)


def test_the_backward_pass_can_do_without_the_preactivation(layer):
    out, kept = EXPERTS.call(**layer, for_backward=False)
    assert kept is None
    expected = grads_of(pk.moe_experts(**layer), layer)
    torch.testing.assert_close(grads_of(out, layer), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [3, 40])
def test_an_idle_expert_is_never_read_and_learns_nothing(tokens, layer):
    layer["experts"] = layer["experts"].masked_fill(layer["experts"] == 1, -1)
    layer |= {name: layer[name][:tokens] for name in ("x", "experts", "weights")}
    for name in FLOATS[2:]:
        layer[name].data[1] = torch.nan
    grads = grads_of(out := pk.moe_experts(**layer), layer)
    assert all(x.isfinite().all() for x in (out, *grads))
    assert not any(grad[1].any() for grad in grads[2:])


def test_a_token_of_nan_reaches_no_other(layer):
    expected = pk.moe_experts(**layer)
    layer["x"].data[5] = torch.nan
    got = pk.moe_experts(**layer)
    assert got[5].isnan().all()
    assert torch.equal(got[:5], expected[:5]) and torch.equal(got[6:], expected[6:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_does_not_move_a_value_across_the_limit(dtype, device):
    """Both gates round to the limit, and only the one below it has a gradient."""
    x, down = torch.ones(1, 1).to(device, dtype), torch.ones(1, 1, 2).to(device, dtype)
    bias = torch.tensor([[7.0001, 6.9999, 1, 1]], device=device, requires_grad=True)
    routing = torch.zeros(1, 1, dtype=torch.int32, device=device), torch.ones(1, 1).to(device)
    pk.moe_experts(x, *routing, x.new_zeros(1, 4, 1), down, gate_up_bias=bias, limit=7).backward()
    assert bias.grad[0, 0] == 0 and abs(bias.grad[0, 1] - 1.005) < 0.01


def test_the_parts_compose_into_the_layer(driver):
    layer = arguments_of(case_named("moe_experts-plain"), driver, needs_grad=True)
    y, rows, offsets = pk.moe_permute(layer["x"], layer["experts"], len(layer["down"]))
    hidden = pk.glu(pk.grouped_matmul(y, layer["gate_up"], offsets))
    parts = pk.moe_combine(
        pk.grouped_matmul(hidden, layer["down"], offsets), layer["weights"], rows
    )
    results = [(x, *grads_of(x, layer, FLOATS[:4])) for x in (parts, pk.moe_experts(**layer))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "width"), [(64, 32), (584, 328), (256, 520)])
def test_blocks_that_draw_many_uneven_tiles_miss_none(size, width, dtype, gpu):
    """Experts get from no rows to thousands. Each block takes tens of tiles."""
    torch.manual_seed(0)
    tokens, count = 30000, 300
    experts = (torch.rand(tokens, 4, device=gpu) ** 3 * count).int()
    experts[experts % 7 == 3] = -1
    shapes = (tokens, size), experts.shape, (count, 2 * width, size), (count, size, width)
    given = [(torch.randn(x, device=gpu) * x[-1] ** (1 - len(x) / 2)).to(dtype) for x in shapes]

    def both_passes(dtype):
        x, *others = leaves = [x.detach().to(dtype).requires_grad_() for x in given]
        out = pk.moe_experts(x, experts, *others)
        return out, *torch.autograd.grad(out, leaves, x.detach())

    for got, exact in zip(both_passes(dtype), both_passes(torch.float32), strict=True):
        # For each expert, or for each 100 tokens.
        errors, sizes = (x.reshape(count, -1).norm(dim=1) for x in (got - exact, exact))
        assert (errors <= 1e-2 * sizes).all()


def test_a_cuda_graph_follows_new_routing(gpu, memory):
    layer = arguments_of(case_named("moe_experts-plain"), GuardedDriver(gpu, memory), "bfloat16")
    logits = torch.randn(len(layer["x"]), len(layer["down"]), device=gpu)

    def step():
        return pk.moe_experts(**layer | pk.moe_route(logits, 2)._asdict())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    logits.normal_()[:, 0] += 100
    graph.replay()
    assert torch.equal(out, step())


def layer_with(**changes):
    valid = {
        "x": torch.ones(3, 8),
        "experts": torch.zeros(3, 2).long(),
        "weights": torch.ones(3, 2),
    }
    stacks = {"gate_up": torch.ones(4, 12, 8), "down": torch.ones(4, 8, 6)}
    return lambda: pk.moe_experts(**valid | stacks | changes)


def grouped_with(*offsets, **changes):
    valid = {"x": torch.ones(5, 64), "weights": torch.ones(2, 3, 64)}
    return lambda: pk.grouped_matmul(**valid | changes, offsets=torch.tensor(offsets or (0, 2, 5)))


BYTES = torch.ones(2, 3, 64, dtype=torch.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (layer_with(experts=torch.full((3, 2), 4)), "experts must hold -1 or one of the 4 experts"),
        (layer_with(weights=torch.ones(3, 1)), "weights must have shape [S,k] = [3, 2]"),
        (layer_with(gate_up=torch.ones(4, 8, 12)), "gate_up must have shape [E,2F,D] = [4, 8, 8]"),
        (layer_with(gate_up=torch.ones(4, 13, 8)), "gate_up must have an even second axis, got 13"),
        (layer_with(gate_up=torch.ones(12, 8)), "gate_up must have shape [E,2F,D], got [12, 8]"),
        (layer_with(gate_up=torch.ones(1025, 2, 8)), "gate_up must have between 1 and 1024"),
        (layer_with(down=torch.ones(4, 6, 8)), "down must have shape [E,D,F] = [4, 8, 6]"),
        (layer_with(down=torch.ones(4, 8, 6).half()), "down must be float32 like x, got float16"),
        (layer_with(down_bias=torch.ones(8)), "down_bias must have shape [E,D] = [4, 8]"),
        (layer_with(down_scale=torch.ones(4, 8)), "down must be int8 or uint8, got float32"),
        (layer_with(activation="tanh"), "activation must be one of"),
        (layer_with(alpha=0), "alpha must be a finite number above 0, got 0"),
        (layer_with(limit=torch.nan), "limit must be above 0, got nan"),
        (layer_with(up_offset=torch.inf), "up_offset must be finite, got inf"),
        (grouped_with(2, 5), "offsets must have shape [E+1] = [3], got [2]"),
        (grouped_with(1, 2, 5), "offsets must start at 0, got 1"),
        (grouped_with(0, 4, 3), "offsets must never fall and must stay within the 5 rows of x"),
        (grouped_with(0, 4, 6), "offsets must never fall and must stay within the 5 rows of x"),
        (grouped_with(weights=BYTES), "weights must be float32 like x, got int8"),
        (grouped_with(weights=BYTES, scale=torch.ones(2, 3, 4)), "scale must have shape [E,N] or"),
        (grouped_with(weights=BYTES, scale=torch.ones(3)), "scale must have shape [E,N] or"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_argument_is_named(call, message):
    pattern = f"^(moe_experts|grouped_matmul): {re.escape(message)}"
    with pytest.raises((ValueError, TypeError), match=pattern):
        call()
