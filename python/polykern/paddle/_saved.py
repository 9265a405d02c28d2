"""Keeps tensors for a PyLayer's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from polykern._operator import Tensor


class Saved:
    """Hands Paddle tensors that are safe to save, and remembers how to get the real ones back."""

    def __init__(self, ctx: Any, tensors: Sequence[Tensor]) -> None:
        # A saved output would hold the graph that holds it.
        tensors = [tensor.detach() for tensor in tensors]
        # `recompute` loses an empty tensor's place, and a view's strides. So the first stay here,
        # and of the second we save the memory that it spans.
        self._empty = {i: tensor for i, tensor in enumerate(tensors) if 0 in tensor.shape}
        tensors = [tensor for tensor in tensors if 0 not in tensor.shape]
        self._layouts = [None if x.is_contiguous() else (list(x.shape), x.strides) for x in tensors]
        # Paddle checks versions for its own operators, but not for what a PyLayer saves.
        self._versions = [tensor.inplace_version for tensor in tensors]
        if tensors:
            ctx.save_for_backward(*map(_span, tensors))

    def tensors(self, ctx: Any) -> list[Tensor]:
        spans = ctx.saved_tensor() if self._versions else ()
        if any(x.inplace_version > seen for x, seen in zip(spans, self._versions, strict=True)):
            raise RuntimeError(
                "polykern: a tensor that the backward pass needs was changed in place"
            )
        tensors = [
            span if layout is None else paddle.as_strided(span, *layout, span.offset)
            for span, layout in zip(spans, self._layouts, strict=True)
        ]
        for place, tensor in self._empty.items():
            tensors.insert(place, tensor)
        return tensors


def _span(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True))
    return paddle.as_strided(tensor, [last + 1], [1], tensor.offset)
