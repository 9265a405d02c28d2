"""Products with integer operands or weights, and with a choice of sums."""

from __future__ import annotations

from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import Allocator, Attr, Input, Operator, Output, Tensor, Tensors
from polykern.ops.quantize import DTYPES, matrix_shape, rows_of, tensor_or_number, weight_shape

ACTIVATIONS = (None, "relu", "gelu", "silu")
_SUMS = ("float32", "float16")


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The exact int32 product of int8 `[...,K]` and `[K,N]`. K is at most 131,071."""
    return call(INT8_MATMUL, (a, b))[0]


def a8w8_linear(
    x: Tensor,
    qweight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: float | Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Quantises x, multiplies in integers, scales, adds the bias and activates. It has no gradient.

    Args:
        x: `[...,K]`. K is at most 131,071.
        qweight: int8 `[N,K]`, from `quantize_weight` without groups.
        scale: float32 `[N]`.
        bias: `[N]`.
        x_scale: As `quantize` takes it. By default each token has its own.
        activation: None, "relu", "gelu" or "silu".
    """
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        raise ValueError(
            f"a8w8_linear: activation must be one of {ACTIVATIONS}, got {activation!r}"
        )
    tensor, number = tensor_or_number(A8W8, x, x_scale)
    return call(A8W8, (x, qweight, scale, bias, tensor), (number, ACTIVATIONS.index(activation)))[0]


def weight_only_linear(
    x: Tensor, qweight: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for the results of `quantize_weight`. x and bias have gradients."""
    return call(WEIGHT_ONLY, (x, qweight, scale, bias))[0]


def matmul(a: Tensor, b: Tensor, *, accumulate: str = "float32") -> Tensor:
    """`[...,K] @ [K,N]`, with sums in "float32" or, for float16 inputs, in "float16"."""
    if not isinstance(accumulate, str) or accumulate not in _SUMS:
        raise ValueError(f"matmul: accumulate must be one of {_SUMS}, got {accumulate!r}")
    return call(MATMUL, (a, b), (accumulate == "float16",))[0]


def _product(new: Allocator, function: str, a: Tensor, b: Tensor, dtype: str) -> Tensors:
    shape = (*rows_of(function, "a", a), matrix_shape(function, "b", "[K,N]", b)[1])
    return (new.empty(shape, dtype, a),)


def _linear(new: Allocator, function: str, x: Tensor, qweight: Tensor, dtype: str) -> Tensors:
    return (
        new.empty((*rows_of(function, "x", x), weight_shape(new, function, qweight)[0]), dtype, x),
    )


def _rows_are_batched(name: str, tensor: Tensor) -> list[str]:
    return [name, "out"] if len(tensor.shape) > 1 else []


INT8_MATMUL = Operator(
    "int8_matmul",
    function="int8_matmul",
    lead="a",
    inputs=(Input("a"), Input("b")),
    outputs=(Output("out"),),
    allocate=lambda new, a, b: _product(new, "int8_matmul", a, b, "int32"),
    batched=lambda a, _: _rows_are_batched("a", a),
)

_WEIGHT = (Input("qweight"), Input("scale"))
_ACTIVATION = Attr("activation", "int", 0)

A8W8 = Operator(
    "a8w8_linear",
    function="a8w8_linear",
    lead="x",
    inputs=(
        Input("x", autocast="policy"),
        *_WEIGHT,
        Input("bias", optional=True),
        Input("x_scale", optional=True),
    ),
    attrs=(Attr("fixed_x_scale", "float?", None), _ACTIVATION),
    outputs=(Output("out"),),
    allocate=lambda new, x, qweight, *_: _linear(new, "a8w8_linear", x, qweight, new.dtype(x)),
    batched=lambda x, *rest: _rows_are_batched("x", x) if rest[3] is None else [],
)

# For an x that is quantised already.
SCALED_INT8 = Operator(
    "scaled_int8_linear",
    function="a8w8_linear",
    core="a8w8_linear",
    lead="x",
    inputs=(Input("x"), *_WEIGHT, Input("bias", optional=True), Input("x_scale")),
    attrs=(Attr("dtype", "int", in_core=False), _ACTIVATION),
    outputs=(Output("out"),),
    allocate=lambda new, x, qweight, *rest: _linear(
        new, "a8w8_linear", x, qweight, DTYPES[rest[-2]]
    ),
)

WEIGHT_ONLY_BACKWARD = Operator(
    "weight_only_linear_backward",
    function="weight_only_linear",
    lead="grad_out",
    inputs=(Input("grad_out"), *_WEIGHT, Input("bias", optional=True)),
    outputs=(Output("grad_x"), Output("grad_bias")),
    allocate=lambda new, grad_out, qweight, _, bias: (
        new.empty(
            (*grad_out.shape[:-1], weight_shape(new, "weight_only_linear", qweight)[1]),
            new.dtype(grad_out),
            grad_out,
        ),
        None if bias is None else new.like(bias),
    ),
)

WEIGHT_ONLY = Operator(
    "weight_only_linear",
    function="weight_only_linear",
    lead="x",
    inputs=(
        Input("x", grad=True, autocast="policy"),
        *_WEIGHT,
        Input("bias", optional=True, grad=True),
    ),
    outputs=(Output("out", grad=True),),
    allocate=lambda new, x, qweight, *_: _linear(
        new, "weight_only_linear", x, qweight, new.dtype(x)
    ),
    backward=WEIGHT_ONLY_BACKWARD,
    batched=lambda x, *_: _rows_are_batched("x", x),
)

MATMUL_BACKWARD = Operator(
    "matmul_backward",
    function="matmul",
    lead="a",
    inputs=(Input("a"), Input("b"), Input("grad_out")),
    outputs=(Output("grad_a"), Output("grad_b")),
    allocate=lambda new, a, b, _: (new.like(a), new.like(b)),
)

MATMUL = Operator(
    "matmul",
    function="matmul",
    lead="a",
    inputs=[Input(name, grad=True, autocast="policy") for name in "ab"],
    attrs=(Attr("float16_sums", "bool", False),),
    outputs=(Output("out", grad=True),),
    allocate=lambda new, a, b, _: _product(new, "matmul", a, b, new.dtype(a)),
    backward=MATMUL_BACKWARD,
    batched=lambda a, *_: _rows_are_batched("a", a),
)

OPERATORS = (INT8_MATMUL, A8W8, SCALED_INT8, WEIGHT_ONLY, MATMUL)

for _function in ("a8w8_linear", "weight_only_linear", "matmul"):
    declare_autocast(_function, float16="autocast", bfloat16="autocast")
