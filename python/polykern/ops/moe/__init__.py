"""Sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

from typing import NamedTuple

from polykern._autocast import declare_autocast
from polykern._operator import Operator, Tensor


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
    return DispatchResult(*DISPATCH.call(x=x, gates=gates, bias=bias, k=k, capacity=capacity))


def moe_permute(
    x: Tensor, experts: Tensor, num_experts: int, *, capacity: int | None = None
) -> PermuteResult:
    """`moe_dispatch` for the `[S,k]` choices of your own router, in which -1 means none."""
    return PermuteResult(
        *PERMUTE.call(x=x, experts=experts, num_experts=num_experts, capacity=capacity)
    )


def moe_combine(y: Tensor, weights: Tensor | None, rows: Tensor) -> Tensor:
    """Returns `[S,D]`: for each token s, the sum over j of `weights[s,j] * y[rows[s,j]]`.

    A row of -1 is skipped, and the others must be distinct. `weights=None` means ones.
    """
    return COMBINE.call(y=y, weights=weights, rows=rows)[0]


def _dispatch(name: str, attrs: str, outputs: str, positive_only: bool) -> Operator:
    backward = Operator(
        f"{name}_backward",
        function="moe_dispatch",
        core="moe_dispatch_backward",
        lead="grad_y",
        inputs="gates weights rows experts grad_y grad_weights",
        outputs="grad_x grad_gates",
        constants={"positive_only": positive_only},
    )
    return Operator(
        name,
        function="moe_dispatch",
        core="moe_dispatch",
        inputs="x gates bias",
        attrs=attrs,
        outputs=outputs,
        backward=backward,
        autocast="x",
        required="k",
    )


def _combine(name: str, skip_zero_weights: bool) -> Operator:
    constants = {"skip_zero_weights": skip_zero_weights}
    backward = Operator(
        f"{name}_backward",
        function="moe_combine",
        core="moe_combine_backward",
        inputs="y weights rows grad_out",
        outputs="grad_y grad_weights",
        constants=constants,
    )
    return Operator(
        name,
        function="moe_combine",
        core="moe_combine",
        inputs="y weights rows",
        outputs="out",
        backward=backward,
        autocast="y",
        constants=constants,
    )


_DISPATCHED = " ".join(DispatchResult._fields)
DISPATCH = _dispatch("moe_dispatch", "k capacity", _DISPATCHED, positive_only=False)
COMBINE = _combine("moe_combine", skip_zero_weights=False)

PERMUTE = Operator(
    "moe_permute",
    inputs="x experts",
    attrs="num_experts capacity",
    outputs=" ".join(PermuteResult._fields),
    backward=Operator(
        "moe_permute_backward",
        function="moe_permute",
        core="moe_combine",
        inputs="grad_y rows",
        outputs="grad_x",
        aliases={"y": "grad_y", "out": "grad_x"},
    ),
    autocast="x",
    required="num_experts",
)

# For drop-ins that mark a dropped choice by a weight of 0, and give it row 0.
GATE_DISPATCH = _dispatch(
    "_moe_gate_dispatch",
    "k capacity padded",
    f"{_DISPATCHED} rows_by_choice choice_ends",
    positive_only=True,
)
COMBINE_NONZERO = _combine("_moe_combine_nonzero", skip_zero_weights=True)

OPERATORS = (DISPATCH, PERMUTE, COMBINE, GATE_DISPATCH, COMBINE_NONZERO)

for _function in ("moe_dispatch", "moe_permute", "moe_combine"):
    declare_autocast(_function, float16="autocast", bfloat16="autocast")
