"""The drop-ins against Paddle's own operators."""

import numpy as np
import paddle
import pytest
from paddle.incubate.nn.functional.moe_gate_dispatch import math_moe_gate_dispatch

from helpers.drop_ins import (
    check_composed_drop_ins,
    check_kvcache_drop_in,
    check_quantised_drop_ins,
)
from helpers.nms import random_paddle_call
from polykern.compat import paddle as drop_ins
from polykern.compat.paddle import (
    batch_norm,
    flash_attention,
    moe_combine,
    moe_gate_dispatch,
    multiclass_nms3,
    weight_quantize,
)


def assert_close(got, expected, tolerance=1e-5):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), tolerance, tolerance, strict=True)


def tracked(*shape):
    tensor = paddle.randn(shape)
    tensor.stop_gradient = False
    return tensor


class PlainGradients(paddle.autograd.PyLayer):
    """Works the gradients out from the five outputs."""

    @staticmethod
    def forward(ctx, x, gates, options):
        outputs = moe_gate_dispatch(x.detach(), gates.detach(), *options)
        ctx.routing, ctx.shape = [output.detach() for output in outputs[1:]], gates.shape
        return outputs[:2]

    @staticmethod
    def backward(ctx, grad_y, grad_weights):
        weights, scatter_index, _, expert_id = ctx.routing
        counted = (weights > 0).astype("float32")
        rows = paddle.gather(grad_y, scatter_index.T.flatten()).reshape([*weights.shape, -1])
        grad_gates = paddle.put_along_axis(
            paddle.zeros(ctx.shape), expert_id.astype("int64"), grad_weights * counted, 1
        )
        return (rows * counted.unsqueeze(2)).sum(1), grad_gates


@pytest.mark.parametrize("use_pad", [True, False])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("size", [(4, 4, 2, 2, 2), (8192, 64, 128, 4, 512)], ids=str)
def test_moe_gate_dispatch_has_the_gradients_of_a_plain_layer(size, with_bias, use_pad):
    tokens, experts, width, k, capacity = size
    paddle.seed(tokens)
    x, gates = tracked(tokens, width), tracked(tokens, experts)
    options = (paddle.randn([experts]) if with_bias else None, k, capacity, use_pad)
    got, expected = (
        moe_gate_dispatch(x, gates, *options)[:2],
        PlainGradients.apply(x, gates, options),
    )
    grads = [paddle.randn(output.shape) for output in got]
    assert_close(*(paddle.grad(list(y), [x, gates], grads) for y in (got, expected)))


def test_moe_gate_dispatch_matches_paddles_python_version():
    paddle.seed(0)
    x, gates = paddle.randn([40, 8]), paddle.nn.functional.softmax(paddle.randn([40, 6]))
    got = moe_gate_dispatch(x, gates, None, 2, 40, True)
    expected = math_moe_gate_dispatch(x, gates, None, 2, 40, True)
    assert_close(
        [a.astype(b.dtype).reshape(b.shape) for a, b in zip(got, expected, strict=True)],
        expected,
        0,
    )


def test_moe_combine_matches_a_plain_gather():
    paddle.seed(0)
    y, weights = tracked(70, 12), tracked(30, 2)
    index = paddle.randperm(70, "int32")[:60].reshape([30, 2])
    expected = (paddle.gather(y, index.flatten()).reshape([30, 2, 12]) * weights.unsqueeze(2)).sum(
        1
    )
    grad = paddle.randn([30, 12])
    assert_close(
        *(
            [out, *paddle.grad(out, [y, weights], grad)]
            for out in (moe_combine(y, weights, index), expected)
        )
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_multiclass_nms3_returns_exactly_what_paddle_does(dtype):
    rows = 0
    for seed in range(600):
        arrays, attributes = random_paddle_call(seed, dtype)
        tensors = [x if x is None else paddle.to_tensor(x) for x in arrays]
        expected = paddle._C_ops.multiclass_nms3(*tensors, *attributes)
        assert_close(multiclass_nms3(*tensors, *attributes), expected, 0)
        rows += expected[0].shape[0]
    assert rows > 5000


def statistics(channels):
    random = np.random.default_rng(0)
    return [
        paddle.to_tensor(random.uniform(0.5, 2, channels), "float32", stop_gradient=i < 2)
        for i in range(4)
    ]


@pytest.mark.parametrize("miopen", ["0", "1"])
@pytest.mark.parametrize("use_global_stats", [None, True, False])
@pytest.mark.parametrize(
    ("data_format", "shape"),
    [
        ("NC", [9, 6]),
        ("NCL", [4, 6, 11]),
        ("NCHW", [4, 6, 5, 7]),
        ("NCDHW", [2, 6, 3, 4, 5]),
        ("NLC", [4, 11, 6]),
        ("NHWC", [4, 5, 7, 6]),
        ("NDHWC", [2, 3, 4, 5, 6]),
    ],
)
def test_batch_norm_follows_paddle_over_steps(
    data_format, shape, use_global_stats, miopen, monkeypatch
):
    monkeypatch.setenv("FLAGS_batch_norm_use_miopen", miopen)
    paddle.seed(0)
    states = {batch_norm: statistics(6), paddle.nn.functional.batch_norm: statistics(6)}
    for step in range(5):
        x, grad, results = tracked(*shape) * (step + 1) + step, paddle.randn(shape), []
        for function, state in states.items():
            y = function(x, *state, step < 4, 0.8, 1e-3, data_format, use_global_stats)
            # Paddle's own backward pass takes training=False to mean the running statistics.
            grads = (
                paddle.grad(y, [x, *state[2:]], grad)
                if step < 4 or use_global_stats is not False
                else []
            )
            results.append([y, *grads, *state[:2]])
        assert_close(*results, 1e-4)


def test_batch_norm_passes_one_value_a_channel_through_as_paddle_does():
    x, results = paddle.randn([1, 6, 1, 1]), []
    for function in (batch_norm, paddle.nn.functional.batch_norm):
        state = statistics(6)
        results.append([function(x, *state, training=True), *state])
    assert_close(*results)


def test_batch_norm_keeps_the_layout_of_a_transposed_view():
    x = paddle.randn([3, 5, 7, 6]).transpose([0, 3, 1, 2])
    y = batch_norm(x, *statistics(6), training=True)
    assert y.strides == x.strides
    assert_close([y], [paddle.nn.functional.batch_norm(x, *statistics(6), training=True)])


def test_running_statistics_move_under_to_static():
    def step(x, mean, variance, weight, bias):
        return batch_norm(x, mean, variance, weight, bias, training=True)

    states = {step: statistics(6), paddle.jit.to_static(step, full_graph=True): statistics(6)}
    for _ in range(3):
        x = tracked(4, 6, 5, 7)
        results = []
        for function, state in states.items():
            y = function(x, *state)
            results.append([y, *paddle.grad(y.sin().sum(), [x, *state[2:]]), *state[:2]])
        assert_close(*results)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(causal):
    inputs = [tracked(2, length, 4, 16) for length in (9, 14, 14)]
    results = []
    for function in (flash_attention, paddle.nn.functional.flash_attention.flash_attention):
        out, softmax = function(*inputs, causal=causal)
        assert softmax is None
        results.append([out, *paddle.grad(out.sin().sum(), inputs)])
    assert_close(*results)


def test_flash_attn_with_kvcache_takes_paddles_tensors():
    check_kvcache_drop_in(paddle.to_tensor)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
# Paddle's llm.int8 writes out of bounds with an arch of 70.
@pytest.mark.parametrize(
    ("algo", "arch"),
    [
        ("llm.int8", 80),
        *((f"weight_only_int{bits}", arch) for bits in (8, 4) for arch in (70, 80, 90)),
    ],
)
@pytest.mark.parametrize(
    ("size", "group"), [(64, -1), (320, -1), (192, 64), (256, 128), (192, 128)]
)
def test_weight_quantize_gives_paddles_bytes(dtype, algo, arch, size, group):
    weight = np.random.default_rng(size).normal(size=(size, 48)).astype(np.float32)
    weight[:, 1] = 0
    weight[:, 2] *= 1e-6
    weight[:, 4] *= 5e-8  # In float16, its scale rounds to 0.
    weight[:, 3] = np.resize([127, 0.5, -0.5, 1.5, 2.5, -63.5], size)
    weight = paddle.to_tensor(weight).astype(dtype)
    results = [
        function(weight, algo, arch, group)
        for function in (weight_quantize, paddle.nn.quant.weight_quantize)
    ]
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_the_quantised_drop_ins_take_paddles_tensors():
    check_quantised_drop_ins(paddle.to_tensor)


def test_the_composed_drop_ins():
    check_composed_drop_ins(paddle.to_tensor)


@pytest.mark.parametrize("mask", [None, "bool", "float32"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", [[2], []])
def test_scaled_dot_product_attention_equals_paddles(mask, causal, rows):
    inputs = tracked(*rows, 7, 4, 8), tracked(*rows, 9, 2, 8), tracked(*rows, 9, 2, 8)
    if mask:
        mask = paddle.randn([*rows, 1, 7, 9]).clip(min=-1).add(paddle.ones([])).astype(mask)
    results = []
    for module in (drop_ins, paddle.nn.functional):
        out = module.scaled_dot_product_attention(*inputs, mask, is_causal=causal, scale=0.2)
        results.append([out, *paddle.grad(out.sin().sum(), inputs)])
    assert_close(*results)


def test_the_permuted_dispatch_puts_every_ranks_ith_expert_together():
    x, gates = tracked(20, 4), paddle.randn([20, 6])
    y, *routing = drop_ins.moe_gate_dispatch_permute(x, gates, None, 2, 5, 2)
    by_expert, *expected = moe_gate_dispatch(x, gates, None, 2, 5, True)
    experts = by_expert.split(6)
    stages = paddle.stack([paddle.concat(experts[i::3]) for i in range(3)])
    assert_close([y, *routing], [stages, *expected], 0)
    weights = paddle.randn(y.shape)
    assert_close(*(paddle.grad((rows * weights).sum(), x) for rows in (y, stages)))


@pytest.mark.parametrize("size", [64, 192, 320])
def test_weight_only_linear_takes_a_short_last_group(size):
    x, weight = paddle.rand([3, size]), paddle.randn([size, 32])
    packed, scale = weight_quantize(weight, group_size=128)
    steps = scale.repeat_interleave(128, 0)[:size]
    expected = x @ ((weight / steps).round() * steps)
    assert_close(
        [drop_ins.weight_only_linear(x, packed, None, scale, group_size=128)], [expected], 1e-4
    )


def test_quant_linear_takes_a_bias_of_one_row():
    x, weight, bias = paddle.rand([3, 8]), paddle.ones([8, 4], "int8"), paddle.rand([4])
    assert_close(*([drop_ins.quant_linear(x, weight, given)] for given in (bias[None], bias)), 0)


def calls_on_any_batch():
    """Each with the sizes after the batch and the length."""
    plain, grouped = (
        weight_quantize(paddle.randn([192, 32]), *how)
        for how in (["llm.int8"], ["weight_only_int8", None, 128])
    )
    codes = paddle.ones([192, 4], "int8")
    return {
        "qkvpacked": (lambda x: drop_ins.flash_attn_qkvpacked(x)[0], [4, 2, 8]),
        "sdpa": (lambda x: drop_ins.scaled_dot_product_attention(x, x, x, is_causal=True), [2, 8]),
        "llm_int8": (lambda x: drop_ins.llm_int8_linear(x, plain[0], None, plain[1], 2.0), [192]),
        "quant_linear": (lambda x: drop_ins.quant_linear(x, codes, in_num_col_dims=2), [96, 2]),
        "weight_only": (
            lambda x: drop_ins.weight_only_linear(x, grouped[0], None, grouped[1], group_size=128),
            [192],
        ),
    }


@pytest.mark.parametrize("name", calls_on_any_batch())
def test_drop_ins_trace_with_unknown_batch_and_length(name):
    function, sizes = calls_on_any_batch()[name]

    def traced(x):
        return function(x)

    spec = paddle.static.InputSpec([None, None, *sizes])
    static = paddle.jit.to_static(traced, input_spec=[spec], full_graph=True)
    for lead in ([2, 5], [3, 1]):
        x = paddle.randn([*lead, *sizes])
        assert_close([static(x)], [function(x)])
