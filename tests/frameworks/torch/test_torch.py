import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import polykern as pk
import polykern.torch
from helpers.common import EVERYWHERE, arguments_of, run_script
from polykern._check.compare import measure, misses
from polykern._check.drivers import TorchDriver
from polykern.compat.fla import chunk_kda
from polykern.compat.paddle import fused_rotary_position_embedding
from polykern.compat.rwkv import RUN_CUDA
from polykern.ops import OPERATORS


class Recorder(TorchDispatchMode):
    """Notes each polykern operator that reaches the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "polykern":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def wkv_inputs(device, length=70, needs_grad=True, dtype=torch.float32):
    torch.manual_seed(length)
    shapes = [(8,), (8,), (2, length, 8), (2, length, 8)]
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=needs_grad) for s in shapes]


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases_directly_and_through_the_dispatcher(case, device):
    assert not misses(measure(case, "float32", TorchDriver(device)), "float32")
    with Recorder() as recorder:
        assert not misses(measure(case, "float32", TorchDriver(device)), "float32")
    assert recorder.calls


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_opcheck(case, device):
    arguments = arguments_of(case, TorchDriver(device), needs_grad=True)
    with Recorder() as recorder:
        outputs = [x for x in case.family.run(**arguments).values() if x.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
    declared = {op.name: op for op in OPERATORS}
    for operator, values in recorder.calls:
        op = declared[operator.name().removeprefix("polykern::")]
        tracked = {spec.name for spec in op.inputs if spec.grad}
        fresh = [
            x.detach().nan_to_num().requires_grad_(x.is_floating_point() and spec.name in tracked)
            if torch.is_tensor(x)
            else x
            for spec, x in zip(operator._schema.arguments, values, strict=False)
        ]
        results = torch.library.opcheck(operator, tuple(fresh))
        assert set(results.values()) == {"SUCCESS"}


KDA_ATTRS = "scale l2norm gate lower_bound beta_sigmoid beta_scale state_v_first"
SCORING = "scale window_left window_right softcap causal"
RELEASED = {
    "wkv": "time_decay time_first k v state cu_seqlens valid",
    "rope": "q k v cos sin positions interleaved base rotary_dim time_major",
    "kda": f"q k v g beta A_log dt_bias cu_seqlens initial_state valid {KDA_ATTRS}",
    "kda_decode": f"q k v g beta A_log dt_bias cu_seqlens state state_indices {KDA_ATTRS}",
    "attention": "q k v alibi_slopes mask valid cu_seqlens_q cu_seqlens_k seed "
    f"{SCORING} top_left dropout fixed_seed deterministic",
    "attention_decode": "q k_cache v_cache cache_seqlens k v block_table valid alibi_slopes "
    + SCORING,
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_arguments_keep_their_places(name):
    arguments, names = getattr(torch.ops.polykern, name).default._schema.arguments, RELEASED[name]
    assert [x.name for x in arguments[: len(names.split())]] == names.split()
    assert all(x.has_default_value() for x in arguments[len(names.split()) :])


def test_opcheck_in_place(device):
    q, k = torch.randn(2, 2, 5, 3, 8, device=device)
    for arguments in ((q.clone(),), (q.clone(), k.clone())):
        assert set(torch.library.opcheck(torch.ops.polykern.rope_, arguments).values()) == {
            "SUCCESS"
        }


def test_gradcheck(cpu):
    decay, first, k, v = wkv_inputs(cpu, 9, dtype=torch.float64)
    state = (torch.rand(2, 3, 8, dtype=torch.float64) + 1).requires_grad_()
    assert torch.autograd.gradcheck(pk.wkv, (decay, first, k, v, state))
    cos, sin = torch.randn(2, 9, 4, dtype=torch.float64)
    q = k.detach().view(2, 9, 2, 4).requires_grad_()
    assert torch.autograd.gradcheck(lambda q: pk.rope(q, cos=cos, sin=sin), (q,))


def model(decay, first, k, v):
    """Takes [B,C,T], so that the operators see transposed tensors."""
    y, state = pk.wkv(decay, first, k.transpose(1, 2), v.transpose(1, 2))
    heads = y.unflatten(-1, (2, -1))
    q, k = pk.rope(heads, k.transpose(1, 2).unflatten(-1, (2, -1)), rotary_dim=heads.shape[-1] // 2)
    return q, k, state


def test_compiles_once_for_dynamic_lengths(device):
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in (128, 196, 257):
        decay, first, *tokens = wkv_inputs(device, length)
        inputs = [decay, first, *(x.detach().mT.contiguous().requires_grad_() for x in tokens)]
        with torch.compiler.set_stance("default" if length == 128 else "fail_on_recompile"):
            got = compiled(*inputs)
        expected = model(*inputs)
        torch.testing.assert_close(got, expected, check_stride=True)
        grads = [
            torch.autograd.grad(sum(x.sin().sum() for x in y), inputs) for y in (got, expected)
        ]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_compiles_kda_its_drop_in_and_decoding_for_dynamic_lengths(device):
    def step(x, A_log, pool):
        q, k, v, g = x.transpose(2, 3)
        beta = g[..., 0].sigmoid()
        options = {"l2norm": True, "gate": "sigmoid", "A_log": A_log, "lower_bound": -5.0}
        out, state = pk.kda(q, k, v, g, beta, output_final_state=True, **options)
        again, _ = chunk_kda(q, k, out, -g.abs(), beta, 0.5, state, use_qk_l2norm_in_kernel=True)
        with torch.no_grad():
            return again, pk.kda_decode(q, k, v, g, beta, pool, **options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    A_log = torch.randn(1, 1, 3, 1, device=device, requires_grad=True)
    pools = {f: torch.zeros(2, 3, 8, 8, device=device) for f in (step, compiled)}
    for length in (128, 196, 257):
        x, results = torch.randn(4, 2, 3, length, 8, device=device, requires_grad=True), []
        for function, pool in pools.items():
            with torch.compiler.set_stance("default" if length == 128 else "fail_on_recompile"):
                outputs = function(x, A_log, pool)
            results.append([*outputs, pool, *torch.autograd.grad(outputs[0].sum(), (x, A_log))])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_compiles_packed_batches_drop_ins_and_writes_in_place(device):
    def step(decay, first, k, v, offsets, qk, table):
        y = pk.wkv(decay, first, k[0], v[0], cu_seqlens=offsets).y
        pk.rope(qk[:, :, :2], qk[:, :, 2:3], inplace=True)
        rotated, _, _ = fused_rotary_position_embedding(qk, sin=table, cos=table)
        return y, RUN_CUDA(*k.shape, decay, first, k, v), rotated

    inputs = [*wkv_inputs(device, needs_grad=False), torch.tensor([0, 9, 9, 60], device=device)]
    qk, table = torch.randn(2, 5, 4, 8, device=device), torch.randn(1, 5, 1, 8, device=device)
    eager_qk = qk.clone()
    got = torch.compile(step, fullgraph=True, dynamic=True)(*inputs, qk, table)
    torch.testing.assert_close((got, qk), (step(*inputs, eager_qk, table), eager_qk))


def test_compiles_integer_results_and_running_statistics_for_dynamic_lengths(device):
    def step(x, weight, mean, variance):
        x = pk.batch_norm(x.T, mean, variance, weight, training=True)
        y, weights, rows, offsets, _ = pk.moe_dispatch(x, x[:, :5].softmax(1), 2)
        out = pk.moe_combine(y.sin(), weights, rows)
        scene = x.detach()[None]
        found = pk.multiclass_nms(scene[..., :4], scene.mT, score_threshold=0.5, iou_threshold=0.5)
        return out, x, offsets, *found

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    weight = torch.randn(8, device=device, requires_grad=True)
    statistics = {f: [torch.ones(8, device=device) for _ in range(2)] for f in (step, compiled)}
    for length in (128, 196, 257):
        x, results = torch.randn(8, length, device=device, requires_grad=True), []
        for function, running in statistics.items():
            with torch.compiler.set_stance("default" if length == 128 else "fail_on_recompile"):
                outputs = function(x, weight, *running)
            results.append(
                [*outputs, *running, *torch.autograd.grad(outputs[0].sum(), (x, weight))]
            )
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("imports", ["polykern as pk, torch", "torch, polykern as pk"])
def test_the_first_call_may_be_inside_torch_compile(imports, cpu):
    script = f"""
        import {imports}
        x = torch.randn(1, 4, 2, 8, requires_grad=True)
        compiled = torch.compile(lambda x: pk.rope(x), fullgraph=True, dynamic=True)
        compiled(x).sum().backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            print(torch.equal(pk.rope(x), compiled(x)), x.grad is not None)
    """
    assert run_script(script) == "True True"


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    grads = []
    for wrap in (lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)):
        inputs = wkv_inputs(device)
        wrap(lambda *x: pk.rope(pk.wkv(*x).y[..., None, :]), *inputs).square().sum().backward()
        grads.append([x.grad for x in inputs])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_saved_input_changed_in_place_raises(device):
    decay, first, k, _ = wkv_inputs(device)
    v = torch.randn_like(k)
    y = pk.wkv(decay, first, k, v).y
    pk.rope(v.view(2, -1, 2, 4), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_outputs_may_be_changed_in_place(device):
    inputs = wkv_inputs(device)
    expected = torch.autograd.grad((pk.wkv(*inputs).y * 2).sum(), inputs)
    torch.testing.assert_close(
        torch.autograd.grad(pk.wkv(*inputs).y.mul_(2).sum(), inputs), expected
    )


def test_second_and_forward_derivatives_raise(device):
    inputs = wkv_inputs(device)
    for y in (pk.wkv(*inputs).y, pk.rope(inputs[2].view(2, -1, 2, 4))):
        with pytest.raises(RuntimeError, match="has no second derivative"):
            torch.autograd.grad(y.square().sum(), inputs[2], create_graph=True)
    x = torch.randn(1, 3, 2, 4, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        pk.rope(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(NotImplementedError, match=r"no gradient under torch\.func"):
        torch.func.grad(lambda x: pk.rope(x).sum())(x)


def test_negated_views_meta_tensors_and_inference_mode(device):
    x = torch.randn(1, 3, 2, 4, device=device)
    assert torch.equal(pk.rope(torch._neg_view(x)), pk.rope(-x))
    y, state = pk.wkv(*(t.to("meta") for t in wkv_inputs(device)))
    assert (y.shape, state.shape, y.device.type) == ((2, 70, 8), (2, 3, 8), "meta")
    with torch.inference_mode():
        assert torch.equal(pk.rope(x.clone(), inplace=True), pk.rope(x))


def test_the_profiler_sees_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pk.rope(torch.randn(1, 3, 2, 4))
    assert "polykern::rope" in [event.key for event in profile.key_averages()]


def through_torch_ops(*inputs):
    return torch.ops.polykern.wkv(*inputs)[:2]


@pytest.mark.parametrize("way", ["eager", "torch.ops", "compiled"])
def test_the_policy_decides_under_autocast(device, policy, way):
    compiled = torch.compile(lambda *x: pk.wkv(*x), fullgraph=True, backend="aot_eager")
    wkv = {"eager": pk.wkv, "torch.ops": through_torch_ops, "compiled": compiled}[way]
    decay, first, k, v = wkv_inputs(device)

    def dtypes(half, k=k):
        with torch.autocast(device, half):
            y, state = wkv(decay, first, k, v.to(half))
        grads = torch.autograd.grad(y.sum(), (decay, k))
        assert (state.dtype, *(grad.dtype for grad in grads)) == (
            torch.float32,
            torch.float32,
            k.dtype,
        )
        return y.dtype

    assert (dtypes(torch.float16), dtypes(torch.bfloat16)) == (torch.float16, torch.bfloat16)
    policy["wkv", "float16"] = "float32"
    assert (dtypes(torch.float16), dtypes(torch.bfloat16)) == (torch.float32, torch.bfloat16)
    policy["wkv", "bfloat16"] = "keep"
    assert dtypes(torch.bfloat16, k.bfloat16()) == torch.bfloat16
    with pytest.raises(TypeError, match="v must be float32 like k"):
        dtypes(torch.bfloat16)


def test_autocast_leaves_tables_positions_and_in_place_arguments_alone(device):
    x, table = torch.randn(1, 2, 1, 8, device=device), torch.randn(2, 8, device=device)
    positions = torch.tensor([5000, 5001], device=device)
    with torch.autocast(device, torch.bfloat16):
        got = pk.rope(x, cos=table, sin=table), pk.rope(x, positions=positions)
        assert pk.rope(x.clone(), inplace=True).dtype == torch.float32
    half = x.bfloat16()
    expected = pk.rope(half, cos=table, sin=table), pk.rope(half, positions=positions)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
