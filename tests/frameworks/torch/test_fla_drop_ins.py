import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

import polykern as pk
from polykern.compat.fla import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_kda_gate,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)

FUSED = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


def inputs(device, length=40, per_head=False):
    """q, k, v, g, beta, A_log, dt_bias and a state."""
    torch.manual_seed(0)
    gates = (2,) if per_head else (2, 16)
    shapes = [(2, 16), (2, 16), (2, 8), gates, (2,)]
    shapes = [*((3, length, *shape) for shape in shapes), (2,), gates, (3, 2, 16, 8)]
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def assert_same_with_grads(got, expected, leaves):
    grads = [
        torch.autograd.grad(
            sum(x.sin().sum() for x in y), leaves, allow_unused=True, retain_graph=True
        )
        for y in (got, expected)
    ]
    torch.testing.assert_close((*got, *grads[0]), (*expected, *grads[1]), rtol=2e-4, atol=2e-4)


def in_transformers(function, *tensors, **options):
    """Its own fallback, even where it would hand the call to fla."""
    return getattr(function, "__wrapped__", function)(
        *tensors, **options, use_qk_l2norm_in_kernel=True
    )


@pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("doubled", [False, True])
def test_kda_equals_transformers_on_activated_inputs(function, lower_bound, doubled, device):
    q, k, v, g, beta, A_log, dt_bias, state = leaves = inputs(device)
    states = {"initial_state": state, "output_final_state": True}
    gate = {"A_log": A_log, "dt_bias": dt_bias.flatten(), "lower_bound": lower_bound}
    got = function(q, k, v, g, beta, **states, **gate, **FUSED, allow_neg_eigval=doubled)
    z, rate = g + dt_bias, A_log.exp()[:, None]
    g = -rate * softplus(z) if lower_bound is None else lower_bound * (rate * z).sigmoid()
    beta = beta.sigmoid() * (1 + doubled)
    expected = in_transformers(chunk_kimi_delta_attention, q, k, v, g, beta, chunk_size=4, **states)
    assert_same_with_grads(got, expected, leaves)


def test_the_gated_delta_rule_equals_transformers(device):
    q, k, v, g, beta, A_log, dt_bias, state = leaves = inputs(device, per_head=True)
    states = {"initial_state": state, "output_final_state": True}
    got = chunk_gated_delta_rule(q, k, v, g, beta, **states, A_log=A_log, dt_bias=dt_bias, **FUSED)
    activated = (q, k, v, -A_log.exp() * softplus(g + dt_bias), beta.sigmoid())
    expected = in_transformers(torch_chunk_gated_delta_rule, *activated, **states)
    assert_same_with_grads(got, expected, leaves)


@pytest.mark.parametrize("flag", ["state_v_first", "transpose_state_layout"])
@pytest.mark.parametrize("length", [2, 40])
def test_states_with_values_first(flag, length, device):
    *tokens, A_log, _, state = leaves = inputs(device, length)
    options = {"A_log": A_log, "output_final_state": True, **FUSED}
    out, final = chunk_kda(*tokens, initial_state=state.mT.contiguous(), **{flag: True}, **options)
    assert final.is_contiguous()
    assert_same_with_grads(
        (out, final.mT), chunk_kda(*tokens, initial_state=state, **options), leaves
    )


def test_gate_options_wait_for_their_flag_and_hints_change_nothing(device):
    q, k, v, g, beta, A_log, *_ = inputs(device)
    tokens = (q, k / 8, v, -g.abs(), beta.sigmoid())
    out, state = chunk_kda(*tokens, A_log=A_log, lower_bound=-5, safe_gate=True, chunk_size=32)
    assert state is None and torch.equal(out, pk.kda(*tokens).out)


def test_mixed_dtypes(device):
    q, k, v, g, beta, A_log, _, state = inputs(device)
    tokens = (q.bfloat16(), k.bfloat16(), v, g, beta)
    options = {"A_log": A_log, "initial_state": state.half(), **FUSED}
    chunked, recurrent = (f(*tokens, **options)[0] for f in (chunk_kda, fused_recurrent_kda))
    assert recurrent.dtype == torch.float32 and torch.equal(chunked, recurrent.bfloat16())


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"return_intermediate_states": True}, NotImplementedError, "return_intermediate_states"),
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"head_first": True}, NotImplementedError, "head_first"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ({"use_gate_in_kernel": True}, ValueError, "A_log"),
    ],
)
def test_what_is_lacking_raises(options, error, name):
    with pytest.raises(error, match=f"chunk_kda: {name}"):
        chunk_kda(*inputs("cpu")[:5], **options)


def test_a_beta_for_each_value_raises():
    q, k, v, g, *_ = inputs("cpu")
    with pytest.raises(NotImplementedError, match="fused_recurrent_kda: beta"):
        fused_recurrent_kda(q, k, v, g, v)


@pytest.mark.parametrize("given", ["g beta", "gk", "g gk beta", ""])
def test_the_recurrent_gated_delta_rule_adds_its_gates(given, device):
    q, k, v, raw, beta, *_, state = leaves = inputs(device)
    gates = {"g": -softplus(raw[..., 0]), "gk": -softplus(raw), "beta": beta.sigmoid()}
    states = {"initial_state": state, "output_final_state": True}
    gates = {name: gates[name] for name in given.split()}
    got = fused_recurrent_gated_delta_rule(q, k, v, **gates, **states, use_qk_l2norm_in_kernel=True)
    g = gates.get("gk", torch.zeros_like(raw)) + gates.get("g", torch.zeros_like(beta))[..., None]
    beta = gates.get("beta", torch.ones_like(beta))
    expected = in_transformers(chunk_kimi_delta_attention, q, k, v, g, beta, chunk_size=4, **states)
    assert_same_with_grads(got, expected, leaves)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_gate_alone_equals_the_gate_in_the_kernel(lower_bound, device):
    q, k, v, g, beta, A_log, dt_bias, _ = leaves = inputs(device)
    gate = {"A_log": A_log, "dt_bias": dt_bias.flatten(), "lower_bound": lower_bound}
    expected = chunk_kda(q, k, v, 30 * g, beta, **gate, **FUSED)[:1]
    activated = fused_kda_gate(30 * g, **gate)
    got = chunk_kda(q, k, v, activated, beta, **FUSED | {"use_gate_in_kernel": False})[:1]
    assert_same_with_grads(got, expected, leaves)
    assert fused_kda_gate(g.half()).dtype == torch.float32
    assert fused_kda_gate(g, output_dtype=torch.bfloat16).dtype == torch.bfloat16
