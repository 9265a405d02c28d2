from pathlib import Path

import numpy as np
import pytest
import torch

import polykern as pk
from families import kernels_for
from helpers.common import arguments_of, case_named
from polykern._check.drivers import TorchDriver
from polykern.ops.quantize import reference

STORED = Path(__file__).parent.parent / "data" / "weights_format_1.npz"


@pytest.mark.parametrize("name", ["int8", "int8_in_64", "int4", "int4_in_32"])
def test_weights_stored_in_format_1_still_open(name, device):
    with np.load(STORED) as stored:
        qweight, scale, weight = (
            torch.tensor(stored[f"{name}.{part}"], device=device)
            for part in ("qweight", "scale", "weight")
        )
    assert torch.equal(pk.dequantize_weight(qweight, scale, "float32"), weight)
    torch.testing.assert_close(
        pk.weight_only_linear(torch.eye(128, device=device), qweight, scale), weight.T
    )


def test_the_layout_of_4_bits(device):
    qweight, scale = pk.quantize_weight(torch.tensor([[-14.0, 14, 0, 2]], device=device), bits=4)
    assert qweight.tolist() == [[0xF1, 0x98]] and scale.tolist() == [2]


def test_float64_is_quantised_in_float64(cpu):
    x = torch.tensor([[127, 0.5 + 1e-12, 0.5, -2.5 - 1e-12]], dtype=torch.float64)
    assert pk.quantize(x).q.tolist() == pk.quantize_weight(x).qweight.tolist() == [[127, 1, 0, -3]]


@pytest.mark.parametrize("size", [1e-44, 1e-38, 1e-30, 1e30, 3e38])
def test_rows_of_any_size_are_quantised_alike(size, device):
    x = (np.random.default_rng(0).uniform(-1, 1, (200, 64)) * size).astype(np.float32)
    for got, expected in zip(
        pk.quantize(torch.tensor(x, device=device)), reference.quantize(x), strict=True
    ):
        np.testing.assert_array_equal(got.cpu(), expected)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_token_that_is_not_finite_spoils_only_itself(rows, bad, dtype, device):
    x = torch.randn(rows, 96, device=device).to(dtype)
    weight = pk.quantize_weight(torch.randn(40, 96, device=device))
    spoilt = x.clone()
    spoilt[0, 5] = bad
    for function in (pk.a8w8_linear, pk.weight_only_linear):
        out = function(spoilt, *weight)
        assert not out[0].isfinite().any() and torch.equal(out[1:], function(x, *weight)[1:])


@pytest.mark.parametrize("rows", [3, 70])
def test_scales_too_small_for_float16_keep_their_precision(rows, device):
    x = torch.randn(rows, 256, device=device).half() * 100
    weight = pk.quantize_weight(torch.randn(40, 256, device=device) * 1e-4, group_size=64)
    expected = x.float() @ pk.dequantize_weight(*weight, torch.float32).T
    assert (pk.weight_only_linear(x, *weight) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("bits", "group"), [(8, None), (8, 64), (4, None), (4, 32), (4, 128)])
@pytest.mark.parametrize(
    ("rows", "channels", "size"),
    # Each height with whole and with split terms, wide tiles before narrow, and long channels.
    [
        *((rows, 17001, 384) for rows in (5, 13, 20, 33, 100)),
        *((rows, 4100, 12416) for rows in (5, 13, 20, 33, 100, 250)),
        (1000, 4500, 2176),
        (2, 40, 65536),
    ],
)
def test_every_tiling_of_quantised_weights(rows, channels, size, bits, group, dtype, gpu):
    x, bias = (torch.randn(shape, device=gpu, dtype=dtype) for shape in ((rows, size), channels))
    weight = torch.randn(channels, size, device=gpu) / size**0.5
    weight = pk.quantize_weight(weight, bits=bits, group_size=group)
    expected = x.double() @ pk.dequantize_weight(*weight, torch.float32).double().T + bias
    out = pk.weight_only_linear(x, *weight, bias)
    assert (out - expected).abs().max() < 8 * torch.finfo(dtype).eps
    assert torch.equal(out, pk.weight_only_linear(x, *weight, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("bits", "group"), [(8, None), (8, 64), (4, None), (4, 32), (4, 128)])
@pytest.mark.parametrize("channels", [13, 416, 811])
def test_the_identity_reads_each_quantised_weight_back(channels, bits, group, dtype, cpu):
    """The channels end within a strip, on a whole vector, and after several tiles."""
    stored = pk.quantize_weight(torch.randn(channels, 640), bits=bits, group_size=group)
    weight = pk.dequantize_weight(*stored, torch.float32).to(dtype)
    x = torch.eye(640, dtype=dtype, requires_grad=True)
    out = pk.weight_only_linear(x, *stored)
    out.backward(torch.eye(640, channels, dtype=dtype))
    assert torch.equal(out, weight.T)
    assert torch.equal(x.grad[:channels], weight[:640]) and not x.grad[channels:].any()


def test_a_given_scale_clamps_and_turns_nan_to_zero(device):
    x = torch.tensor([1e38, -1e38, torch.inf, -torch.inf, torch.nan, 38.25, -38.1, 0.4]).to(device)
    assert pk.quantize(x, scale=0.3).q.tolist() == [127, -127, 127, -127, 0, 127, -127, 1]


@pytest.mark.parametrize("transposed", [False, True])
def test_float16_sums_round_as_they_go(transposed, device):
    case = case_named("matmul-[300] by 520 by 1152")
    a, b = arguments_of(case, TorchDriver(device), "float16").values()
    b, expected = b.T.contiguous().T if transposed else b, a.double() @ b.double()
    for kernel in kernels_for(case, device, "float16"):
        with pk.use_kernel(kernel):
            results = [pk.matmul(a, b, accumulate=sums) for sums in ("float32", "float16")]
        fine, coarse = ((out - expected).norm() / expected.norm() for out in results)
        assert fine < 2**-12 and 2 * fine < coarse < 2**-11 * (1152 / 16) ** 0.5


def test_gradcheck(cpu):
    x, b, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 3, 32), (32, 5), 5)
    )
    weight = pk.quantize_weight(b.detach().T, bits=4, group_size=32)
    assert torch.autograd.gradcheck(
        lambda x, bias: pk.weight_only_linear(x, *weight, bias), (x, bias)
    )
    assert torch.autograd.gradcheck(pk.matmul, (x, b))


@pytest.mark.parametrize(
    "dtype", ["float16", torch.float16, np.float16, np.dtype("float16")], ids=repr
)
def test_a_dtype_may_come_from_any_library(dtype):
    assert pk.dequantize(np.ones(3, np.int8), np.float32(2), dtype).dtype == np.float16


def test_compiles_once_for_dynamic_rows(device):
    weight = torch.randn(64, 64, device=device)

    def model(x):
        y = pk.weight_only_linear(x, *pk.quantize_weight(weight, bits=4, group_size=32))
        z = pk.a8w8_linear(x.detach(), *pk.quantize_weight(weight), activation="gelu")
        return pk.matmul(y, weight) + z + pk.dequantize(*pk.quantize(z), x.dtype)

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (128, 196, 257):
        x = torch.randn(64, rows, device=device, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 128 else "fail_on_recompile"):
            results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x.T), model(x.T))]
        torch.testing.assert_close(*results)


X, W, S = torch.ones(3, 64), torch.ones(8, 64, dtype=torch.int8), torch.ones(8)
LONG = W[:1, :1].expand(1, 131072)
BAD = [
    (TypeError, "quantize: x must be float", lambda: pk.quantize(W)),
    (ValueError, "quantize: x must have shape", lambda: pk.quantize(X[0, 0])),
    (ValueError, "quantize: rounding must be", lambda: pk.quantize(X, rounding="up")),
    (ValueError, "quantize: scale must hold one number", lambda: pk.quantize(X, scale=S)),
    (ValueError, "quantize: scale must be finite", lambda: pk.quantize(X, scale=-1)),
    (TypeError, "quantize: scale must be a torch", lambda: pk.quantize(X, scale="1")),
    (RuntimeError, "quantize: x has no gradient", lambda: pk.quantize(X.clone().requires_grad_())),
    (TypeError, "dequantize: q must be int8", lambda: pk.dequantize(X, 1, "float32")),
    (TypeError, "dequantize: dtype must be", lambda: pk.dequantize(W, S, torch.int32)),
    (ValueError, "quantize_weight: bits must be", lambda: pk.quantize_weight(X, bits=3)),
    (
        ValueError,
        "quantize_weight: group_size must be",
        lambda: pk.quantize_weight(X, group_size=0),
    ),
    (
        ValueError,
        "quantize_weight: group_size must divide",
        lambda: pk.quantize_weight(X, group_size=128),
    ),
    (
        ValueError,
        "quantize_weight: weight must have an even K",
        lambda: pk.quantize_weight(X[:, :5], bits=4),
    ),
    (
        ValueError,
        "dequantize_weight: scale must have shape",
        lambda: pk.dequantize_weight(W, S.expand(4, 8).T, "float32"),
    ),
    (TypeError, "int8_matmul: a must be int8", lambda: pk.int8_matmul(X, W.T)),
    (TypeError, "int8_matmul: b must", lambda: pk.int8_matmul(W, X.T)),
    (ValueError, "int8_matmul: b must have shape", lambda: pk.int8_matmul(W, W)),
    (
        ValueError,
        "int8_matmul: a must have a K of at most 131071, or int32 could",
        lambda: pk.int8_matmul(LONG, LONG.T),
    ),
    (
        ValueError,
        "a8w8_linear: x must have a K of at most",
        lambda: pk.a8w8_linear(LONG.float(), LONG, S[:1]),
    ),
    (TypeError, "a8w8_linear: x must be float", lambda: pk.a8w8_linear(W, W, S, x_scale=S)),
    (TypeError, "a8w8_linear: qweight must be int8", lambda: pk.a8w8_linear(X, W.byte(), S)),
    (ValueError, "a8w8_linear: scale must have shape", lambda: pk.a8w8_linear(X, W, S[:, None])),
    (ValueError, "a8w8_linear: x_scale must hold", lambda: pk.a8w8_linear(X, W, S, x_scale=S)),
    (
        ValueError,
        "a8w8_linear: activation must be",
        lambda: pk.a8w8_linear(X, W, S, activation="tanh"),
    ),
    (
        TypeError,
        "weight_only_linear: scale must be float32",
        lambda: pk.weight_only_linear(X, W, S.half()),
    ),
    (
        ValueError,
        r"weight_only_linear: x must have shape \[...,K\] = \[3, 128\]",
        lambda: pk.weight_only_linear(X, W.byte(), S),
    ),
    (
        ValueError,
        "weight_only_linear: bias must have shape",
        lambda: pk.weight_only_linear(X, W, S, S[:7]),
    ),
    (
        RuntimeError,
        "weight_only_linear: scale has no gradient",
        lambda: pk.weight_only_linear(X, W, S.clone().requires_grad_()),
    ),
    (TypeError, "matmul: a must be float16 for", lambda: pk.matmul(X, X.T, accumulate="float16")),
    (ValueError, "matmul: accumulate must be", lambda: pk.matmul(X, X.T, accumulate="half")),
    (ValueError, "matmul: b must have shape", lambda: pk.matmul(X, X.T[None])),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_input_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
