"""A drop-in, or the gate report, with one argument spoiled: a result or a clear error."""

import inspect
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import polykern as pk
from helpers.spoiling import seeded, spoil
from polykern.compat import causal_conv1d, fla, flash_attn, paddle, rwkv


def valid_calls():
    torch.manual_seed(0)
    heads, packed, offsets = torch.rand(2, 5, 2, 16), torch.rand(9, 2, 16), torch.tensor([0, 4, 9])
    beta, keys, channels = torch.rand(2, 5, 2), torch.rand(2, 5, 8), torch.rand(8)
    x, weight, table = torch.rand(3, 64).half(), torch.rand(64, 32).half(), torch.rand(9, 16)
    qweight, scale = paddle.weight_quantize(weight)
    codes, rows = torch.ones(64, 32).char(), torch.tensor([[0], [2]]).int()
    caches = torch.rand(2, 9, 2, 16), torch.rand(2, 9, 2, 16)
    recurrence = heads, heads, heads, -heads, beta
    return {
        pk.kda_gate_report: (-heads,),
        rwkv.RUN_CUDA: (2, 5, 8, channels, channels, keys, keys),
        rwkv.wkv_cuda.forward: (2, 5, 8, -channels, channels, keys, keys, keys.clone()),
        causal_conv1d.causal_conv1d_fn: (keys, torch.rand(5, 3), None, None, torch.rand(2, 5, 2)),
        causal_conv1d.causal_conv1d_update: (keys, torch.rand(2, 5, 3), torch.rand(5, 3)),
        fla.causal_conv1d: (keys, torch.rand(8, 3), channels, keys, torch.rand(2, 8, 3), True),
        fla.rms_norm_gated: (keys, keys, channels, channels),
        fla.chunk_kda: recurrence,
        fla.fused_recurrent_kda: recurrence,
        fla.chunk_gated_delta_rule: (heads, heads, heads, -beta, beta),
        fla.fused_recurrent_gated_delta_rule: (heads, heads, heads, -beta, -heads, None, beta),
        fla.fused_kda_gate: (heads, torch.rand(2), torch.rand(32)),
        flash_attn.flash_attn_kvpacked_func: (heads, torch.rand(2, 5, 2, 2, 16)),
        flash_attn.flash_attn_varlen_qkvpacked_func: (torch.rand(9, 3, 2, 16), offsets, 5),
        flash_attn.flash_attn_varlen_kvpacked_func: (
            *(packed, torch.rand(9, 2, 2, 16), offsets, offsets, 5, 5),
        ),
        paddle.flash_attn_varlen_qkvpacked: (torch.rand(10, 3, 2, 16), offsets, offsets, 5, 5, 0.2),
        paddle.scaled_dot_product_attention: (heads, heads, heads, torch.rand(2, 5, 5)),
        paddle.moe_gate_dispatch_permute: (x, torch.rand(3, 4), None, 2, 3, 2),
        flash_attn.flash_attn_func: (heads, heads, heads),
        flash_attn.flash_attn_qkvpacked_func: (torch.rand(2, 5, 3, 2, 16),),
        flash_attn.flash_attn_varlen_func: (packed, packed, packed, offsets, offsets, 5, 5),
        flash_attn.flash_attn_with_kvcache: (
            *(heads, *caches, heads, heads, table[:, :8], table[:, 8:]),
            torch.tensor([0, 4]),
        ),
        paddle.batch_norm: (torch.rand(4, 8, 3, 3), channels.clone(), channels.clone()),
        paddle.convert_weight: (qweight, scale),
        paddle.dequant_int8: (codes.int(), torch.rand(32), "float32"),
        paddle.flash_attention: (heads, heads, heads),
        paddle.flash_attn_qkvpacked: (torch.rand(2, 5, 4, 2, 16),),
        paddle.flash_attn_unpadded: (packed, packed, packed, offsets, offsets, 5, 5, 0.2),
        paddle.fused_rotary_position_embedding: (heads, heads, heads, table[:5], table[:5]),
        paddle.llm_int8_linear: (x, codes.T, None, torch.rand(32)),
        paddle.matmul: (x, weight),
        paddle.moe_combine: (x, torch.rand(2, 1), rows),
        paddle.moe_gate_dispatch: (x, torch.rand(3, 4), None, 2, 3, True),
        paddle.multiclass_nms3: (torch.rand(2, 6, 4), torch.rand(2, 3, 6), None, 0.1, 5, 5),
        paddle.quant_int8: (x, None, None, 0.5, 1, 127.0, -127.0),
        paddle.quant_linear: (x.float(), codes, torch.rand(32), 1, "relu", False, 1.0, [1.0] * 32),
        paddle.weight_dequantize: (qweight, scale),
        paddle.weight_only_linear: (x, qweight, None, scale),
        paddle.weight_quantize: (weight,),
    }


def test_every_drop_in_is_called():
    public = {
        getattr(module, name)
        for module in (causal_conv1d, fla, flash_attn, paddle)
        for name in module.__all__
    }
    assert public <= set(valid_calls())


@pytest.mark.parametrize("function", valid_calls(), ids=lambda function: function.__name__)
@seeded(150)
@given(data=st.data())
def test_a_spoiled_argument_gives_a_result_or_a_clear_error(function, cpu, data):
    call = inspect.signature(function).bind(*valid_calls()[function])
    function(*call.args)
    call.apply_defaults()
    name = data.draw(st.sampled_from(sorted(set(call.arguments) - {"kwargs"})))
    call.arguments[name] = spoil(data.draw, call.arguments[name])
    try:
        function(*call.args, **call.kwargs)
    except (ValueError, TypeError, NotImplementedError) as error:
        assert re.match(r"[\w.]+: \w+", str(error))


@pytest.mark.parametrize("function", valid_calls(), ids=lambda function: function.__name__)
@pytest.mark.parametrize("tensor", [torch.ones(3), torch.ones(3).long(), torch.ones(0)], ids=str)
def test_a_tensor_in_any_place_gives_a_result_or_a_clear_error(function, tensor, cpu):
    call = inspect.signature(function).bind(*valid_calls()[function])
    call.apply_defaults()
    call.arguments.pop("kwargs", None)
    for name in call.arguments:
        try:
            function(**call.arguments | {name: tensor})
        except (ValueError, TypeError, NotImplementedError) as error:
            assert re.match(r"[\w.]+: \w+", str(error)), name
