"""The references against independent implementations, and their gradients against differences."""

import numpy as np
import pytest
import torch
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

from helpers.common import DIFFERENTIABLE, case_named
from polykern._check.compare import expected, relative_error
from polykern.ops.attention import reference as attention_reference
from polykern.ops.kda import reference as kda_reference
from polykern.ops.linear import reference as linear_reference
from polykern.ops.quantize import reference as quantize_reference
from polykern.ops.rope import reference as rope_reference
from polykern.ops.wkv import reference as wkv_reference


def test_wkv_matches_transformers():
    arguments = expected(case_named("wkv-state"), "float32").arguments
    tensors = {name: torch.tensor(x, dtype=torch.float32) for name, x in arguments.items()}
    *inputs, state = tensors.values()
    y, state = rwkv_linear_attention_cpu(*inputs, list(state.unbind(1)), return_state=True)
    for got, wanted in zip(wkv_reference.wkv(**arguments), (y, torch.stack(state, 1)), strict=True):
        assert relative_error(got, wanted.double().numpy()) < 1e-5


def test_attention_matches_torch():
    arguments = expected(case_named("attention-added mask"), "float64").arguments
    q, k, v = (torch.tensor(arguments[name]).transpose(1, 2) for name in "qkv")
    mask = torch.tensor(arguments["mask"]) + torch.full((70, 110), -torch.inf).triu(41)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    got, _ = attention_reference.attention(**arguments, causal=True)
    np.testing.assert_allclose(got, out.transpose(1, 2), atol=1e-12)


def test_kda_matches_transformers():
    arguments = expected(case_named("kda-gates of 0 and -5.0"), "float32").arguments
    tensors = [
        torch.tensor(arguments[name]).float()
        for name in ("q", "k", "v", "g", "beta", "initial_state")
    ]
    theirs = recurrent_kimi_delta_attention(*tensors, True, use_qk_l2norm_in_kernel=True)
    for got, wanted in zip(kda_reference.kda(**arguments), theirs, strict=True):
        assert relative_error(got, wanted.double().numpy()) < 1e-5


@pytest.mark.parametrize(
    ("interleaved", "rotate"), [(False, rotate_half), (True, rotate_every_two)]
)
def test_rope_matches_transformers(interleaved, rotate):
    x, (cos, sin) = torch.randn(2, 5, 3, 8).double(), torch.randn(2, 5, 8).double()
    got = rope_reference.rope(x.numpy(), cos=cos.numpy(), sin=sin.numpy(), interleaved=interleaved)
    np.testing.assert_allclose(got, x * cos[:, None] + rotate(x) * sin[:, None], atol=1e-14)


def test_quantised_products_match_torch():
    torch.manual_seed(0)
    x, weight = torch.randn(40, 64).double(), torch.randn(24, 64).double()
    qweight, scale = quantize_reference.quantize_weight(weight.numpy())
    theirs = torch.fake_quantize_per_channel_affine(
        weight.float(), torch.tensor(scale).float(), torch.zeros(24).int(), 0, -127, 127
    )
    got = linear_reference.weight_only_linear(x.numpy(), qweight, scale)
    assert relative_error(got, (x @ theirs.double().T).numpy()) < 1e-6

    q, _ = quantize_reference.quantize(x.numpy())
    exact = torch._int_mm(torch.tensor(q), torch.tensor(qweight).T)
    np.testing.assert_array_equal(linear_reference.int8_matmul(q, qweight.T), exact)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients_match_finite_differences(case):
    arguments, _, output_grads, grads = expected(case, "float64")

    def loss(**changed):
        outputs = case.family.reference(**arguments | changed)
        # The -1e38 of an empty state would swamp the sum.
        return sum(
            (np.where(outputs[n] < -1e30, 0, outputs[n]) * g).sum() for n, g in output_grads.items()
        )

    for name in case.family.tracked(arguments):
        direction = case.generator(name).normal(size=arguments[name].shape)
        above, below = (
            loss(**{name: arguments[name] + step * direction}) for step in (1e-6, -1e-6)
        )
        assert (above - below) / 2e-6 == pytest.approx(
            (grads[name] * direction).sum(), rel=1e-5, abs=1e-6
        )
