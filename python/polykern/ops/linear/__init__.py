"""Products with integer operands or weights, and with a choice of sums."""

from __future__ import annotations

from polykern._arguments import activations, number_of
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor
from polykern.ops.quantize import tensor_or_number

ACTIVATIONS = activations(None, "relu", "gelu", "silu")
_ACCUMULATORS = ("float32", "float16")


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The exact int32 product of int8 `[...,K]` and `[K,N]`. K is at most 131,071."""
    return INT8_MATMUL.call(a=a, b=b)[0]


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
    tensor, number = tensor_or_number(A8W8, x, x_scale)
    return A8W8.call(
        x=x,
        qweight=qweight,
        scale=scale,
        bias=bias,
        x_scale=tensor,
        fixed_x_scale=number,
        activation=number_of("a8w8_linear", "activation", activation, ACTIVATIONS),
    )[0]


def weight_only_linear(
    x: Tensor, qweight: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for the results of `quantize_weight`. x and bias have gradients."""
    return WEIGHT_ONLY.call(x=x, qweight=qweight, scale=scale, bias=bias)[0]


def matmul(a: Tensor, b: Tensor, *, accumulate: str = "float32") -> Tensor:
    """`[...,K] @ [K,N]`, accumulated in "float32" or, for float16 inputs, in "float16"."""
    if not isinstance(accumulate, str) or accumulate not in _ACCUMULATORS:
        raise ValueError(f"matmul: accumulate must be one of {_ACCUMULATORS}, got {accumulate!r}")
    return MATMUL.call(a=a, b=b, float16_sums=accumulate == "float16")[0]


def _rows_are_batched(name: str, tensor: Tensor) -> list[str]:
    return [name, "out"] if len(tensor.shape) > 1 else []


def _by_column(_: Call) -> dict[str, int]:
    return {"b": 1, "qweight": 0, "scale": 0, "bias": 0, "out": -1}


INT8_MATMUL = Operator(
    "int8_matmul",
    inputs="a b",
    outputs="out",
    batched=lambda call: _rows_are_batched("a", call.a),
    by_channel=_by_column,
)

A8W8 = Operator(
    "a8w8_linear",
    inputs="x qweight scale bias x_scale",
    attrs="fixed_x_scale activation",
    outputs="out",
    autocast="x",
    dtype="x",
    batched=lambda call: _rows_are_batched("x", call.x) if call.x_scale is None else [],
    by_channel=_by_column,
)

# For an x that is quantised already.
SCALED_INT8 = Operator(
    "scaled_int8_linear",
    function="a8w8_linear",
    core="a8w8_linear",
    inputs="x qweight scale bias x_scale",
    attrs="dtype activation",
    outputs="out",
    required="x_scale",
    dtype="dtype",
)

WEIGHT_ONLY = Operator(
    "weight_only_linear",
    inputs="x qweight scale bias",
    outputs="out",
    backward=Operator(
        "weight_only_linear_backward",
        function="weight_only_linear",
        inputs="grad_out qweight scale bias",
        outputs="grad_x grad_bias",
    ),
    autocast="x",
    batched=lambda call: _rows_are_batched("x", call.x),
    by_channel=_by_column,
)

MATMUL = Operator(
    "matmul",
    inputs="a b",
    attrs="float16_sums",
    outputs="out",
    backward=Operator(
        "matmul_backward", function="matmul", inputs="a b grad_out", outputs="grad_a grad_b"
    ),
    autocast="a b",
    batched=lambda call: _rows_are_batched("a", call.a),
    by_channel=_by_column,
)

OPERATORS = (INT8_MATMUL, A8W8, SCALED_INT8, WEIGHT_ONLY, MATMUL)

for _function in ("a8w8_linear", "weight_only_linear", "matmul"):
    declare_autocast(_function, float16="autocast", bfloat16="autocast")
