"""Checks of the layers that every framework runs."""

from importlib import import_module
from itertools import pairwise

import numpy as np

WIDTH = 16
DELTA = {"hidden_size": WIDTH, "head_dim": 8, "num_heads": 2}
MIXERS = {
    "convolution": ("ShortConvolution", {"hidden_size": WIDTH, "bias": True}),
    "attention": ("Attention", {"hidden_size": WIDTH, "num_heads": 4, "num_kv_heads": 2}),
    "windowed attention": (
        "Attention",
        {"hidden_size": WIDTH, "num_heads": 2, "qk_norm": True, "window_size": 3, "qkv_bias": True},
    ),
    "kda": ("KimiDeltaAttention", DELTA),
    "bounded kda": (
        "KimiDeltaAttention",
        DELTA | {"num_v_heads": 4, "lower_bound": -5, "allow_neg_eigval": True, "conv_bias": True},
    ),
    "delta net": ("GatedDeltaNet", DELTA | {"num_v_heads": 4}),
    "wide delta net": (
        "GatedDeltaNet",
        DELTA | {"expand_v": 64, "use_gate": False, "use_short_conv": False},
    ),
    "rwkv": ("RwkvTimeMix", {"hidden_size": WIDTH, "layer_idx": 1, "num_layers": 3}),
}
EXPERTS = {"hidden_size": WIDTH, "intermediate_size": 8, "num_experts": 6, "top_k": 2}
LAYERS = MIXERS | {
    "norm": ("RMSNorm", {"hidden_size": WIDTH, "offset": 1.0}),
    "mlp": ("GatedMLP", {"hidden_size": WIDTH, "intermediate_size": 24, "bias": True}),
    "experts": ("MixtureOfExperts", EXPERTS),
    "shared experts": (
        "MixtureOfExperts",
        EXPERTS | {"scoring": "sigmoid", "num_shared_experts": 1},
    ),
}


def build(name, driver):
    """With the same weights in every framework, which are large enough to matter."""
    kind, options = LAYERS[name]
    layer = getattr(import_module(f"polykern.{driver.name}.nn"), kind)(**options)
    random = np.random.default_rng(0)
    shapes = sorted((key, tuple(x.shape)) for key, x in layer.state_dict().items())
    weights = {key: driver.tensor(random.normal(0, 0.4, shape), "float32") for key, shape in shapes}
    layer.load_state_dict(weights)
    return layer.to(driver.device)


def tokens(driver, *sizes, needs_grad=False):
    values = np.random.default_rng(sizes).normal(size=(*sizes, WIDTH))
    return driver.tensor(values, "float32", needs_grad)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=3e-5 * max(abs(expected).max(), 1))


def results_and_gradients(layer, driver, run=None, sizes=(2, 9)):
    x = tokens(driver, *sizes, needs_grad=True)
    y = (layer if run is None else run)(x)
    parameters = dict(layer.named_parameters())
    weights = tokens(driver, *sizes).flip([1])
    grads = driver.grads([y], [weights], [x, *parameters.values()])
    results = dict(zip(("y", "x", *parameters), map(driver.array, (y, *grads)), strict=True))
    for parameter in parameters.values():
        parameter.grad = None
    return results


def check_sequences_stay_apart(name, driver):
    layer, x = build(name, driver), tokens(driver, 3, 9)
    bounds = [(2, 9), (0, 4), (3, 7)]
    alone = [driver.array(layer(x[i : i + 1, a:b]))[0] for i, (a, b) in enumerate(bounds)]

    padded = driver.array(layer(x, valid=driver.tensor(np.array(bounds), "int32")))
    for row, (first, end), expected in zip(padded, bounds, alone, strict=True):
        assert_close(row[first:end], expected)
    assert np.isfinite(padded).all()

    packed = driver.library.concat([x[i, a:b] for i, (a, b) in enumerate(bounds)], 0)
    offsets = driver.tensor(np.array([0, 7, 7, 11, 15]), "int32")
    assert_close(driver.array(layer(packed, cu_seqlens=offsets)), np.concatenate(alone))
    assert_close(driver.array(layer(packed[None], cu_seqlens=offsets))[0], np.concatenate(alone))


def check_decoding(name, driver, wrap=lambda layer: layer):
    """Rows go through a cache in steps that are plain, padded on either side, empty or packed."""
    layer, x = build(name, driver), driver.array(tokens(driver, 2, 16))
    whole = driver.array(layer(driver.tensor(x, "float32")))
    cache, done, run = layer.new_cache(2, 20), [0, 0], wrap(layer)

    def advance(row, count):
        done[row] += count
        return slice(done[row] - count, done[row])

    with driver.library.no_grad():
        for length, bounds in [(5, [(2, 5), (0, 4)]), (1, None), (4, [(4, 4), (1, 3)]), (3, None)]:
            part, spans = np.full((2, length, WIDTH), 7.0), bounds or [(0, length)] * 2
            steps = [advance(row, end - first) for row, (first, end) in enumerate(spans)]
            for row, span in enumerate(spans):
                part[row, slice(*span)] = x[row, steps[row]]
            valid = bounds and driver.tensor(np.array(bounds), "int64")
            y = driver.array(run(driver.tensor(part, "float32"), valid=valid, cache=cache))
            for row, span in enumerate(spans):
                if span[0] < span[1]:
                    assert_close(y[row, slice(*span)], whole[row, steps[row]])

        for offsets in ([0, 5, 7], [0, 0, 1], [0, 1, 2]):
            steps = [advance(row, b - a) for row, (a, b) in enumerate(pairwise(offsets))]
            part, expected = (np.concatenate([a[0, steps[0]], a[1, steps[1]]]) for a in (x, whole))
            offsets = driver.tensor(np.array(offsets), "int32")
            y = layer(driver.tensor(part, "float32"), cu_seqlens=offsets, cache=cache)
            assert_close(driver.array(y), expected)
