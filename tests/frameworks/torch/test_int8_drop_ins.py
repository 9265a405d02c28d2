"""Paddle's quantised operators have no CPU kernels, so these follow their formulas."""

import numpy as np
import pytest
import torch

import polykern as pk
from polykern.compat import paddle


def random(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device) for shape in shapes]


def away(x):
    return (x.double().abs() + 0.5).floor() * x.sign()


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_quant_int8_matmul_and_dequant_int8(round_type, dtype, device):
    x, shift, smooth, scales = (t.to(dtype) for t in random(device, (70, 36), 36, 36, 20))
    rounded = away if round_type else torch.round
    for options, moved in (((shift, smooth), (x + shift) * smooth), ((shift, None), x)):
        q = paddle.quant_int8(x, *options, 0.5, round_type, 64, -50)
        assert torch.equal(q, rounded(moved.float() * 32).clamp(-50, 64).to(torch.int8))
    sums = paddle.matmul(q, q[:20], transpose_y=True)
    assert torch.equal(sums, (q.double() @ q[:20].double().T).int())
    name = str(dtype).removeprefix("torch.")
    assert torch.equal(
        paddle.dequant_int8(sums, scales.float(), name), (sums * scales.float()).to(dtype)
    )


def test_matmul_takes_vectors_transposes_and_the_flag(device, monkeypatch):
    x, y = (t.half() for t in random(device, (2, 512, 5), (512, 7)))
    flipped = x.transpose(1, 2)
    torch.testing.assert_close(
        paddle.matmul(x, y[:, 0], True), (flipped.float() @ y[:, 0].float()).half()
    )
    assert torch.equal(paddle.matmul(x, y, True), pk.matmul(flipped, y))
    monkeypatch.setenv("FLAGS_gemm_use_half_precision_compute_type", "1")
    assert torch.equal(paddle.matmul(x, y, True), pk.matmul(flipped, y, accumulate="float16"))
    assert not torch.equal(paddle.matmul(x, y, True), pk.matmul(flipped, y))
    with pytest.raises(NotImplementedError, match="y must have at most two axes"):
        paddle.matmul(flipped, x)


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("with_bias", [False, True])
def test_quant_linear(round_type, with_bias, device):
    x, w, bias, scales = random(device, (3, 5, 4, 6), (24, 9), 9, 9)
    w, scales, bias = (w * 30).to(torch.int8), scales.abs() + 0.5, bias if with_bias else None
    scaled = x.flatten(2) * 50
    q = (scaled.abs().ceil() * scaled.sign() if round_type else scaled.round()).clamp(-90, 100)
    expected = (q @ w.float() / (100**2 * 0.5 * scales) + (bias if with_bias else 0)).relu()
    got = paddle.quant_linear(
        x, w, bias, 2, "relu", False, 0.5, scales.tolist(), round_type, 100.0, -90.0
    )
    torch.testing.assert_close(got, expected)
    with pytest.raises(ValueError, match="padding_weights must be"):
        paddle.quant_linear(x, w, padding_weights=True)


@pytest.mark.parametrize("arch", [None, 70])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group", [-1, 64, 128])
def test_weight_only_operators(arch, bits, group, device):
    x, weight, bias = (t.half() for t in random(device, (2, 3, 192), (192, 48), 48))
    algo = f"weight_only_int{bits}"
    packed, scale = paddle.weight_quantize(weight, algo, arch, group)
    on_cpu = paddle.weight_quantize(weight.cpu(), algo, arch, group)
    assert torch.equal(packed.cpu(), on_cpu[0]) and torch.equal(scale.cpu(), on_cpu[1])

    scales = scale.float()[None] if group < 0 else scale.float().repeat_interleave(group, 0)[:192]
    most = 2 ** (bits - 1) - 1
    restored = away(weight.float() / scales).clamp(-most, most).float() * scales
    converted = paddle.convert_weight(packed, scale, algo, arch, group)
    assert torch.equal(pk.dequantize_weight(*converted, "float32"), restored.T)
    if arch is None:
        assert torch.equal(
            paddle.weight_dequantize(packed, scale, algo, "float32", group), restored.half()
        )
    out = paddle.weight_only_linear(x, packed, bias, scale, f"int{bits}", arch, group)
    torch.testing.assert_close(out, (x.float() @ restored + bias).half(), rtol=2e-3, atol=2e-3)


def test_llm_int8_linear(device):
    x, weight, bias = random(device, (2, 5, 64), (64, 32), 32)
    x[0, 1, 7], x[1, 2, 30] = 40, -9
    qweight, scale = paddle.weight_quantize(weight, "llm.int8")
    outliers = (x.abs() > 6).flatten(0, 1).any(0)
    ranges = x.abs().where(x.abs() <= 6, 0).amax(-1, keepdim=True)
    small = away(127 * x / ranges).float() * ranges / 127
    expected = x.where(outliers, small) @ (qweight * scale[:, None]).T + bias
    torch.testing.assert_close(
        paddle.llm_int8_linear(x, qweight, bias, scale), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (ValueError, "x must have shape", lambda w: paddle.weight_quantize(w[:, :8])),
        (ValueError, "K that 64 divides", lambda w: paddle.weight_quantize(w[:48])),
        (ValueError, "arch must be", lambda w: paddle.weight_quantize(w, arch=61)),
        (ValueError, "group_size must be", lambda w: paddle.weight_quantize(w, group_size=32)),
        (NotImplementedError, "w4a8", lambda w: paddle.weight_quantize(w, "w4a8")),
        (TypeError, "weight_scale must be", lambda w: paddle.weight_only_linear(w, w)),
        (ValueError, "scale must have shape", lambda w: paddle.convert_weight(w.astype("i1"), w)),
        (
            TypeError,
            "scale must be floating point, got complex64",
            lambda w: paddle.convert_weight(w.astype("i1"), w[0].astype("c8")),
        ),
        (
            ValueError,
            "max_bound must be",
            lambda w: paddle.quant_int8(w, None, None, 1, 0, 200, -1),
        ),
    ],
)
def test_what_is_lacking_or_wrong_is_named(error, text, call):
    with pytest.raises(error, match=text):
        call(np.ones((64, 64), np.float16))
