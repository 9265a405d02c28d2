from __future__ import annotations

from typing import Any

import numpy as np

from polykern._operator import Array


def _losses(
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> tuple[Array, Array]:
    """Each token's share of the loss, and that share's gradient."""
    counted, classes = (labels != ignore_index)[..., None], logits.shape[-1]
    z, slope = np.where(counted, logits, 0) * logit_scale, np.asarray(logit_scale)
    if softcap:
        z = softcap * np.tanh(z / softcap)
        slope = slope * (1 - (z / softcap) ** 2)
    top = z.max(-1, keepdims=True)
    log_sum = np.log(np.exp(z - top).sum(-1, keepdims=True))
    log_p, lse = z - top - log_sum, top + log_sum
    target = (1 - label_smoothing) * (
        labels[..., None] == np.arange(classes)
    ) + label_smoothing / classes
    loss = z_loss * lse**2 - (target * np.where(target > 0, log_p, 0)).sum(-1, keepdims=True)
    grad = (np.exp(log_p) * (1 + 2 * z_loss * lse) - target) * slope
    share = counted / (max(counted.sum(), 1) if reduction == "mean" else 1)
    return (loss * share)[..., 0], grad * share


def cross_entropy(logits: Array, labels: Array, **options: Any) -> Array:
    losses, _ = _losses(logits, labels, **options)
    return np.asarray(losses if options.get("reduction") == "none" else losses.sum())


def cross_entropy_grads(grad_loss: Array, logits: Array, labels: Array, **options: Any) -> Array:
    return np.asarray(_losses(logits, labels, **options)[1] * np.asarray(grad_loss)[..., None])


def linear_cross_entropy(
    x: Array, weight: Array, labels: Array, bias: Array | None = None, **options: Any
) -> Array:
    return cross_entropy(x @ weight.T + (0 if bias is None else bias), labels, **options)


def linear_cross_entropy_grads(
    grad_loss: Array,
    x: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    **options: Any,
) -> dict[str, Array]:
    x = np.where((labels == options.get("ignore_index", -100))[..., None], 0, x)
    grad = cross_entropy_grads(
        grad_loss, x @ weight.T + (0 if bias is None else bias), labels, **options
    )
    tokens = list(range(labels.ndim))
    return {
        "x": grad @ weight,
        "weight": np.tensordot(grad, x, (tokens, tokens)),
        "bias": grad.sum(tuple(tokens)),
    }
