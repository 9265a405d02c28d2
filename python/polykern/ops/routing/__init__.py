"""Choosing and weighing each token's experts."""

from __future__ import annotations

from typing import NamedTuple

from polykern._arguments import number_of
from polykern._autocast import declare_autocast
from polykern._operator import Operator, Tensor

SCORINGS = {"softmax": 0, "sigmoid": 1}


class RouteResult(NamedTuple):
    weights: Tensor
    experts: Tensor


def moe_route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_k: int = 2,
    normalize: bool = False,
    scale: float = 1.0,
) -> RouteResult:
    """Picks each token's `k` best experts, and weighs them.

    Args:
        logits: `[S,E]`. E is at most 1024. Ties go to the lower expert, and NaN ranks last.
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        bias: `[E]`, added to the scores for the choice only.
        groups: Splits the experts into so many equal runs.
        top_groups: A token chooses only within its so many best groups. By default, within all.
        group_k: A group ranks by the sum of its 1 or 2 best scores, with their bias.
        normalize: Divide the chosen scores by their sum.
        scale: Multiplies the weights last.

    Returns:
        `weights`, in float32 or beside float64 in that, and int32 `experts`: `[S,k]`, best first.
    """
    return RouteResult(
        *ROUTE.call(
            logits=logits,
            bias=bias,
            k=k,
            scoring=number_of("moe_route", "scoring", scoring, SCORINGS),
            groups=groups,
            top_groups=groups if top_groups is None else top_groups,
            group_k=group_k,
            normalize=normalize,
            scale=scale,
        )
    )


ROUTE = Operator(
    "moe_route",
    inputs="logits bias",
    attrs="k scoring groups top_groups group_k normalize scale",
    outputs="weights experts",
    backward=Operator(
        "moe_route_backward",
        function="moe_route",
        inputs="logits experts grad_weights",
        attrs="scoring normalize scale",
        outputs="grad_logits",
    ),
    autocast="logits",
    required="k",
    batched=lambda _: ("logits", "weights", "experts"),
)
OPERATORS = (ROUTE,)

declare_autocast("moe_route", float16="keep", bfloat16="keep")
