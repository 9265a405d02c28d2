import numpy as np

from polykern.compat import causal_conv1d, fla, flash_attn, paddle
from polykern.compat.flash_attn import flash_attn_with_kvcache


def check_kvcache_drop_in(to_tensor):
    """It uses a few of the library's own operations, which must do as NumPy's."""
    random = np.random.default_rng(0)
    shapes = [(2, 3, 4, 16), *[(3, 20, 2, 16)] * 2, *[(2, 3, 2, 16)] * 2, *[(20, 4)] * 2]
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    tensors, padding = [to_tensor(x.copy()) for x in arrays], np.array([2, 10], np.int32)
    options = {"cache_seqlens": 9, "causal": True, "return_softmax_lse": True}
    expected = flash_attn_with_kvcache(*arrays, cache_leftpad=padding, **options)
    got = flash_attn_with_kvcache(*tensors, cache_leftpad=to_tensor(padding), **options)
    for a, b in zip((*got, *tensors), (*expected, *arrays), strict=True):
        np.testing.assert_array_equal(a.numpy(), b)


def check_quantised_drop_ins(to_tensor):
    random = np.random.default_rng(0)
    arrays = [
        random.normal(0, 3, shape).astype(np.float32) for shape in ((2, 5, 192), (192, 32), 32)
    ]

    def results(x, weight, bias):
        packed, scale = paddle.weight_quantize(weight, "weight_only_int4", 80, 128)
        plain, plain_scale = paddle.weight_quantize(weight, "llm.int8")
        q = paddle.quant_int8(x[0], None, None, 0.1, 1, 127, -127)
        return [
            paddle.weight_only_linear(x, packed, bias, scale, "int4", 80, 128),
            paddle.weight_dequantize(packed, scale, "weight_only_int4", group_size=128),
            paddle.llm_int8_linear(x, plain, bias, plain_scale, 9.0),
            paddle.quant_linear(x, plain.T, bias, 2, scale_in=0.1),
            paddle.dequant_int8(paddle.matmul(q, plain, False, True), plain_scale, x.dtype),
            paddle.matmul(x, x[0, :, 0], True),
        ]

    for got, expected in zip(results(*map(to_tensor, arrays)), results(*arrays), strict=True):
        assert tuple(got.shape) == expected.shape
        np.testing.assert_allclose(got.numpy(), expected, 1e-5, 1e-5)


def check_composed_drop_ins(to_tensor):
    """Those that reshape, stack or compute with the library's own operations."""
    random = np.random.default_rng(0)
    arrays = [
        random.normal(size=shape).astype(np.float32) for shape in ((12, 3, 2, 8), 2, (64, 32))
    ]

    def results(qkv, rates, weight, offsets):
        heads, tokens = qkv[None, :, 0], qkv[:, 0, 0]
        packed, scale = paddle.weight_quantize(weight, group_size=128)
        x, taps, state = qkv[:, :, 0], weight[:3, :4], qkv[:, :, 1, :4] * 1
        return [
            *causal_conv1d.causal_conv1d_fn(x, taps, None, None, state[:, :, 1:], True),
            causal_conv1d.causal_conv1d_fn(x[:1, :, :3], taps, seq_idx=offsets[None] - 4),
            causal_conv1d.causal_conv1d_update(x[:, :, 0], state, taps),
            state,
            *fla.causal_conv1d(
                tokens[None], weight[:8, :5], output_final_state=True, cu_seqlens=offsets
            ),
            fla.rms_norm_gated(x, x, tokens[0], tokens[1]),
            fla.fused_kda_gate(qkv, rates, qkv[0, 0]),
            fla.fused_kda_gate(qkv, lower_bound=-5),
            fla.fused_recurrent_gated_delta_rule(heads, heads, heads, use_qk_l2norm_in_kernel=True)[
                0
            ],
            flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 6),
            paddle.flash_attn_varlen_qkvpacked(qkv, offsets, offsets, 6, 6, 0.3)[0],
            paddle.moe_gate_dispatch_permute(tokens, tokens, None, 2, 3, 4)[0],
            paddle.weight_only_linear(weight.T, packed, None, scale, group_size=128),
        ]

    arrays.append(np.array([0, 4, 9], np.int32))
    for got, expected in zip(results(*map(to_tensor, arrays)), results(*arrays), strict=True):
        assert tuple(got.shape) == expected.shape
        np.testing.assert_allclose(got.numpy(), expected, 1e-5, 1e-5)
