from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern._check.compare import relative_error
from polykern._operator import Array
from polykern.ops.linear import reference

_Sizes = tuple[int, int, int]
_CHECKED = 200


def _layer(
    sizes: _Sizes, device: str, dtype: Any = None
) -> tuple[Tensor, Tensor, dict[str, Callable[[], Run]]]:
    """x, the weight, and their unquantised product as a peer."""
    rows, channels, size = sizes
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    x, weight = (torch.randn(count, size, device=device, dtype=dtype) for count in (rows, channels))
    name = f"{'torch' if device == 'cpu' else 'cuBLAS'} {str(dtype).removeprefix('torch.')}"
    return x, weight, {name: lambda: partial(linear, x, weight)}


def _last(qweight: Tensor, scale: Tensor) -> tuple[Array, Array]:
    return qweight[-_CHECKED:].cpu().numpy(), array(scale[-_CHECKED:])


def _a8w8(sizes: _Sizes, device: str, dtype: Any = None) -> Setup:
    x, weight, peers = _layer(sizes, device, dtype)
    qweight, scale = pk.quantize_weight(weight)
    ours = partial(pk.a8w8_linear, x, qweight, scale)

    def check() -> None:
        expected = reference.a8w8_linear(array(x[-_CHECKED:]), *_last(qweight, scale))
        require_close("out", ours()[-_CHECKED:, -_CHECKED:], expected, x.dtype)

    return Setup(ours, check, peers, [x.nbytes + qweight.nbytes + ours().nbytes])


def _weight_only(sizes: _Sizes, bits: int, device: str, dtype: Any = None) -> Setup:
    x, weight, peers = _layer(sizes, device, dtype)
    qweight, scale = pk.quantize_weight(weight, bits=bits, group_size=128 if bits == 4 else None)
    ours = partial(pk.weight_only_linear, x, qweight, scale)

    def check() -> None:
        expected = reference.weight_only_linear(array(x[-_CHECKED:]), *_last(qweight, scale))
        require_close("out", ours()[-_CHECKED:, -_CHECKED:], expected, x.dtype)

    return Setup(ours, check, peers, [x.nbytes + qweight.nbytes + scale.nbytes + ours().nbytes])


def _int8(sizes: _Sizes, as_weight: bool, device: str) -> Setup:
    rows, columns, size_k = sizes
    a, b = (
        torch.randint(-128, 128, (count, size_k), device=device, dtype=torch.int8)
        for count in (rows, columns)
    )
    b = b.T if as_weight else b.T.contiguous()
    ours = partial(pk.int8_matmul, a, b)

    def check() -> None:
        expected = reference.int8_matmul(array(a[-_CHECKED:]), array(b[:, -_CHECKED:]))
        np.testing.assert_array_equal(array(ours()[-_CHECKED:, -_CHECKED:]), expected)

    return Setup(
        ours,
        check,
        {"torch": lambda: partial(torch._int_mm, a, b)},
        [a.nbytes + b.nbytes + 4 * rows * columns],
    )


def _matmul(sizes: _Sizes, accumulate: str, device: str) -> Setup:
    rows, columns, size_k = sizes
    a, b = (
        torch.randn(shape, device=device).half() for shape in ((rows, size_k), (size_k, columns))
    )
    ours = partial(pk.matmul, a, b, accumulate=accumulate)

    def check() -> None:
        """Each 16 steps along K add a random error of up to 2^-11 of the accumulator."""
        expected = array(a[-_CHECKED:]) @ array(b[:, -_CHECKED:])
        error = relative_error(array(ours()[-_CHECKED:, -_CHECKED:]), expected)
        print(f"The relative error with {accumulate} accumulators is {error:.1e}.")
        if error > 2**-11 * (size_k / 16 if accumulate == "float16" else 1) ** 0.5:
            raise AssertionError(f"out is {error:.1e} away from the float64 reference")

    peers: dict[str, Callable[[], Run]] = (
        {"cuBLAS": lambda: partial(torch.matmul, a, b)} if a.is_cuda else {}
    )
    return Setup(ours, check, peers, [a.nbytes + b.nbytes + 2 * rows * columns])


def _row(
    name: str, sizes: _Sizes, device: str, setup: Callable[..., Setup], *options: object
) -> Workload:
    return Workload(name.format("×".join(map(str, sizes))), device, partial(setup, sizes, *options))


def _weight_only_rows(sizes: _Sizes, device: str) -> list[Workload]:
    return [
        _row(f"weight_only_linear {{}}, int{bits}", sizes, device, _weight_only, bits)
        for bits in (8, 4)
    ]


def _int8_rows(sizes: _Sizes, device: str) -> list[Workload]:
    return [
        _row("int8_matmul {}", sizes, device, _int8, False),
        _row("int8_matmul {}, b transposed", sizes, device, _int8, True),
    ]


_SQUARE, _TOKENS = (4096, 4096, 4096), (512, 4096, 4096)
_IN_BFLOAT16 = partial(_weight_only, dtype=torch.bfloat16)

WORKLOADS = [
    *(
        _row("a8w8_linear {}", sizes, "cuda", _a8w8)
        for sizes in (_SQUARE, (8192, 14336, 4096), (3001, 11000, 5120), (16, 14336, 4096))
    ),
    *(_row("a8w8_linear {}", (rows, 4096, 4096), "cuda", _a8w8) for rows in (128, 512, 700)),
    *_int8_rows(_SQUARE, "cuda"),
    *(
        row
        for rows in (1, 32, 128, 1024, 8192)
        for row in _weight_only_rows((rows, 14336, 4096), "cuda")
    ),
    *_weight_only_rows((7, 4096, 11008), "cuda"),
    *(
        _row(f"matmul {{}}, {accumulate} accumulators", _SQUARE, "cuda", _matmul, accumulate)
        for accumulate in ("float32", "float16")
    ),
    _row("matmul {}", (128, 128, 524288), "cuda", _matmul, "float32"),
    *(row for rows in (512, 1) for row in _int8_rows((rows, 4096, 4096), "cpu")),
    _row("a8w8_linear {}", (512, 4096, 4096), "cpu", _a8w8),
    *(row for rows in (1, 512) for row in _weight_only_rows((rows, 4096, 4096), "cpu")),
    _row("a8w8_linear {}, bfloat16", _TOKENS, "cpu", partial(_a8w8, dtype=torch.bfloat16)),
    *(
        _row(f"weight_only_linear {{}}, int{bits}, bfloat16", _TOKENS, "cpu", _IN_BFLOAT16, bits)
        for bits in (8, 4)
    ),
    *(
        _row(
            f"matmul {{}}, {accumulate} accumulators", (512, 1024, 4096), "cpu", _matmul, accumulate
        )
        for accumulate in ("float32", "float16")
    ),
]
