import numpy as np

from polykern.compat import paddle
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
