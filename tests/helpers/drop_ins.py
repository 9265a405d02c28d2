import numpy as np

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
