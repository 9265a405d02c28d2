"""Sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

from typing import NamedTuple

from polykern._arguments import check_size, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import Allocator, Attr, Input, Operator, Output, Tensor, Tensors

_MAX_EXPERTS = 1024


class DispatchResult(NamedTuple):
    y: Tensor
    weights: Tensor
    rows: Tensor
    offsets: Tensor
    experts: Tensor


class PermuteResult(NamedTuple):
    y: Tensor
    rows: Tensor
    offsets: Tensor


def moe_dispatch(
    x: Tensor, gates: Tensor, k: int, *, bias: Tensor | None = None, capacity: int | None = None
) -> DispatchResult:
    """Picks each token's `k` best experts, and copies it to one row of `y` for each.

    Args:
        x: `[S,D]`.
        gates: `[S,E]`, used as given. Ties go to the lower expert, and NaN ranks last.
        k: How many experts each token chooses.
        bias: `[E]`, added to the gates for the choice only.
        capacity: The most rows that an expert takes. First choices win slots before second ones.

    Returns:
        `y`: `[S*k,D]` sorted by expert and then by token, or with a capacity `[E*capacity,D]`,
        padded with zeros. `weights`, `rows` and `experts`: `[S,k]`, each choice's gate, row of `y`
        and expert; a dropped choice has weight 0 and row -1. `offsets`: `[E+1]`, the running count
        of kept rows.
    """
    return DispatchResult(*call(DISPATCH, (x, gates, bias), (k, capacity)))


def moe_permute(
    x: Tensor, experts: Tensor, num_experts: int, *, capacity: int | None = None
) -> PermuteResult:
    """`moe_dispatch` for the `[S,k]` choices of your own router, in which -1 means none."""
    return PermuteResult(*call(PERMUTE, (x, experts), (num_experts, capacity)))


def moe_combine(y: Tensor, weights: Tensor | None, rows: Tensor) -> Tensor:
    """Returns `[S,D]`: for each token s, the sum over j of `weights[s,j] * y[rows[s,j]]`.

    A row of -1 is skipped, and the others must be distinct. `weights=None` means ones.
    """
    return call(COMBINE, (y, weights, rows))[0]


def _check_matrix(function: str, name: str, expected: str, tensor: Tensor) -> None:
    if tensor is None:
        raise TypeError(f"{function}: {name} must be a tensor, got None")
    if len(tensor.shape) != 2:
        raise wrong_shape(function, name, expected, tensor)


def _placement(
    new: Allocator,
    function: str,
    x: Tensor,
    experts: int,
    k: int,
    capacity: int | None,
    padded: bool = True,
) -> Tensors:
    """y, rows and offsets."""
    _check_matrix(function, "x", "[S,D]", x)
    tokens, width = x.shape
    if capacity is not None:
        check_size(function, "capacity", capacity, 0, 2**31 - 1)
    rows = experts * capacity if capacity is not None and padded else tokens * k
    return (
        new.empty((rows, width), new.dtype(x), x),
        new.empty((tokens, k), "int32", x),
        new.empty((experts + 1,), "int32", x),
    )


def _allocate_dispatch(
    new: Allocator,
    x: Tensor,
    gates: Tensor,
    bias: Tensor,
    k: int,
    capacity: int | None,
    padded: bool = True,
) -> Tensors:
    _check_matrix("moe_dispatch", "gates", "[S,E]", gates)
    check_size("moe_dispatch", "k", k, 1, _MAX_EXPERTS)
    y, rows, offsets = _placement(new, "moe_dispatch", x, gates.shape[1], k, capacity, padded)
    return y, new.empty(rows.shape, new.dtype(gates), x), rows, offsets, new.like(rows)


def _allocate_gate_dispatch(
    new: Allocator, x: Tensor, gates: Tensor, bias: Tensor, k: int, capacity: int, padded: bool
) -> Tensors:
    outputs = _allocate_dispatch(new, x, gates, bias, k, capacity, padded)
    tokens, experts = gates.shape
    return *outputs, new.empty((k, tokens), "int32", x), new.empty((experts,), "int64", x)


def _allocate_permute(
    new: Allocator, x: Tensor, experts: Tensor, num_experts: int, capacity: int | None
) -> Tensors:
    _check_matrix("moe_permute", "experts", "[S,k]", experts)
    check_size("moe_permute", "num_experts", num_experts, 1, _MAX_EXPERTS)
    return _placement(new, "moe_permute", x, num_experts, experts.shape[1], capacity)


def _token_sums(new: Allocator, y: Tensor, rows: Tensor) -> Tensor:
    _check_matrix("moe_combine", "y", "[rows,D]", y)
    _check_matrix("moe_combine", "rows", "[S,k]", rows)
    return new.empty((rows.shape[0], y.shape[1]), new.dtype(y), y)


def _dispatch_backward(name: str, positive_only: bool) -> Operator:
    return Operator(
        name,
        function="moe_dispatch",
        lead="grad_y",
        inputs=(
            *map(Input, ("gates", "weights", "rows", "experts", "grad_y")),
            Input("grad_weights", optional=True),
        ),
        outputs=(Output("grad_x"), Output("grad_gates")),
        allocate=lambda new, gates, _, rows, __, grad_y, ___: (
            _token_sums(new, grad_y, rows),
            new.like(gates),
        ),
        core="moe_dispatch_backward",
        constants={"positive_only": positive_only},
    )


def _combine(name: str, skip_zero_weights: bool) -> Operator:
    constants = {"skip_zero_weights": skip_zero_weights}
    backward = Operator(
        f"{name}_backward",
        function="moe_combine",
        lead="y",
        inputs=(Input("y"), Input("weights", optional=True), Input("rows"), Input("grad_out")),
        outputs=(Output("grad_y"), Output("grad_weights")),
        allocate=lambda new, y, weights, *_: (
            new.like(y),
            None if weights is None else new.like(weights),
        ),
        core="moe_combine_backward",
        constants=constants,
    )
    return Operator(
        name,
        function="moe_combine",
        lead="y",
        inputs=(
            Input("y", grad=True, autocast="policy"),
            Input("weights", optional=True, grad=True),
            Input("rows"),
        ),
        outputs=(Output("out", grad=True),),
        allocate=lambda new, y, _, rows: (_token_sums(new, y, rows),),
        backward=backward,
        core="moe_combine",
        constants=constants,
    )


_X = Input("x", grad=True, autocast="policy")
_CAPACITY = Attr("capacity", "int?", None)

DISPATCH = Operator(
    "moe_dispatch",
    function="moe_dispatch",
    lead="x",
    inputs=(_X, Input("gates", grad=True), Input("bias", optional=True)),
    attrs=(Attr("k", "int"), _CAPACITY),
    outputs=[Output(name, grad=name in ("y", "weights")) for name in DispatchResult._fields],
    allocate=_allocate_dispatch,
    backward=_dispatch_backward("moe_dispatch_backward", positive_only=False),
)

PERMUTE_BACKWARD = Operator(
    "moe_permute_backward",
    function="moe_permute",
    lead="grad_y",
    inputs=(Input("grad_y"), Input("rows")),
    outputs=(Output("grad_x"),),
    allocate=lambda new, grad_y, rows: (_token_sums(new, grad_y, rows),),
    core="moe_combine",
    aliases={"y": "grad_y", "out": "grad_x"},
)
PERMUTE = Operator(
    "moe_permute",
    function="moe_permute",
    lead="x",
    inputs=(_X, Input("experts")),
    attrs=(Attr("num_experts", "int"), _CAPACITY),
    outputs=[Output(name, grad=name == "y") for name in PermuteResult._fields],
    allocate=_allocate_permute,
    backward=PERMUTE_BACKWARD,
)

COMBINE = _combine("moe_combine", skip_zero_weights=False)

# For drop-ins that mark a dropped choice by a weight of 0, and give it row 0.
GATE_DISPATCH = Operator(
    "_moe_gate_dispatch",
    function="moe_dispatch",
    lead="x",
    inputs=DISPATCH.inputs,
    attrs=(*DISPATCH.attrs, Attr("padded", "bool", True)),
    outputs=(*DISPATCH.outputs, Output("rows_by_choice"), Output("choice_ends")),
    allocate=_allocate_gate_dispatch,
    backward=_dispatch_backward("_moe_gate_dispatch_backward", positive_only=True),
    core="moe_dispatch",
)
COMBINE_NONZERO = _combine("_moe_combine_nonzero", skip_zero_weights=True)

OPERATORS = (DISPATCH, PERMUTE, COMBINE, GATE_DISPATCH, COMBINE_NONZERO)

for _function in ("moe_dispatch", "moe_permute", "moe_combine"):
    declare_autocast(_function, float16="autocast", bfloat16="autocast")
