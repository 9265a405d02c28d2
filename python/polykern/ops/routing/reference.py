from __future__ import annotations

from typing import Any

import numpy as np

from polykern._operator import Array


def _scores(logits: Array, scoring: str) -> Array:
    with np.errstate(invalid="ignore"):
        if scoring == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(powers / powers.sum(1, keepdims=True))


def _best_first(values: Array) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")


def moe_route(
    logits: Array,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_k: int = 2,
    normalize: bool = False,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Returns weights and experts."""
    scores, size, kept = _scores(logits, scoring), logits.shape[1] // groups, top_groups or groups
    ranked = logits if bias is None and kept == groups else scores + (0 if bias is None else bias)
    by_group = ranked.reshape(len(logits), groups, size)
    sums = np.take_along_axis(by_group, _best_first(by_group)[..., :group_k], -1).sum(-1)
    experts = np.zeros((len(logits), k), int)
    for token, order in enumerate(_best_first(ranked)):
        experts[token] = order[np.isin(order // size, _best_first(sums[token])[:kept])][:k]
    weights = np.take_along_axis(scores, experts, 1)
    if normalize:
        weights = weights / (weights.sum(1, keepdims=True) + 1e-20)
    return weights * scale, experts


def moe_route_grads(grad_weights: Array, logits: Array, **options: Any) -> Array:
    scoring, experts = options.get("scoring", "softmax"), moe_route(logits, **options)[1]
    scores, grad_chosen = _scores(logits, scoring), grad_weights * options.get("scale", 1.0)
    if options.get("normalize"):
        chosen = np.take_along_axis(scores, experts, 1)
        total = chosen.sum(1, keepdims=True) + 1e-20
        grad_chosen = (grad_chosen - (grad_chosen * (chosen / total)).sum(1, keepdims=True)) / total
    grad_scores = np.zeros(scores.shape)
    np.put_along_axis(grad_scores, experts, grad_chosen, 1)
    if scoring == "sigmoid":
        return np.asarray(grad_scores * scores * (1 - scores))
    return np.asarray(scores * (grad_scores - (grad_scores * scores).sum(1, keepdims=True)))
