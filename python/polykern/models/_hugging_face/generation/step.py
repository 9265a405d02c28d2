"""A model's decoding step on tensors at fixed addresses, which can so be captured and replayed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache

from polykern._operator import Tensor
from polykern.models._hugging_face.attention import bounding_keys
from polykern.models._hugging_face.generation.cache import FixedCache

Inputs = dict[str, Any]
MASK = "attention_mask"


def why_not_inputs(inputs: Inputs, length: int) -> str | None:
    if length == 0 and inputs.get(MASK) is not None:
        return "its steps are given a mask, and it has no keys"
    for name, x in inputs.items():
        if name.startswith("output_") and x:
            return f"it is given {name}"
        if isinstance(x, bool | int | float | str | Cache | None):
            continue
        if not torch.is_tensor(x) or x.shape[-1:] != (length + 1 if name == MASK else 1,):
            return f"its steps are given {name}"
    return "its mask has four axes" if getattr(inputs.get(MASK), "ndim", 2) != 2 else None


def signature_of(inputs: Inputs) -> list[Any]:
    """Steps with the same one differ only in their tensors' values, and in their masks."""
    return [
        (name, (x.shape[:-1], x.dtype, x.device) if torch.is_tensor(x) else x)
        for name, x in inputs.items()
        if not isinstance(x, Cache) and name != MASK
    ]


class Step:
    """It does not refer to the model, so keeping it keeps no weights alive."""

    def __init__(self, key: Any, inputs: Inputs, cache: FixedCache) -> None:
        self.key, self.cache = key, cache
        self.replay: Callable[[], Any] | None = None
        self._inputs = {name: cache if isinstance(x, Cache) else x for name, x in inputs.items()}
        self._tensors: dict[str, Tensor] = {
            name: x.new_empty(x.shape) for name, x in inputs.items() if torch.is_tensor(x)
        }
        # Padded batches and others share a graph, although only those come with a mask.
        if cache.has_keys:
            tokens = inputs["input_ids"]
            self._tensors[MASK] = tokens.new_empty(len(tokens), cache.capacity)

    def load(self, given: Any, length: int) -> None:
        self.cache.load(given, length)
        if self.cache.has_keys:  # Recurrent layers read the mask's last column as the new token's.
            self._tensors[MASK].fill_(1)

    def feed(self, inputs: Inputs) -> None:
        for name, x in self._tensors.items():
            if (given := inputs.get(name)) is not None:
                (x[:, : given.shape[1]] if name == MASK else x).copy_(given)

    def run(self, model: Any) -> Any:
        self.cache.position.begin_step()
        # A graph can't read the copies of weights that autocast keeps for a while.
        keeps_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with bounding_keys(self.cache.bounds):
                outputs = model(**self._inputs | self._tensors)
        finally:
            torch.set_autocast_cache_enabled(keeps_casts)
        self.cache.position.length.add_(1)
        return outputs
