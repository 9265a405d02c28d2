"""A model's decoding step on tensors at fixed addresses, which can so be captured and replayed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import Cache, PreTrainedTokenizerBase

from polykern._operator import Tensor
from polykern.models._hugging_face.attention import bounding_keys
from polykern.models._hugging_face.generation.cache import FixedCache
from polykern.models._hugging_face.generation.graphs import HostWatch, TensorMethods
from polykern.models._hugging_face.generation.settings import Settings

Inputs = dict[str, Any]
MASK = "attention_mask"


class Declined(Exception):
    """Says why the ordinary loop must serve a call."""


class Key(NamedTuple):
    """A graph serves the steps that have its key, if its cache suits theirs."""

    signature: list[Any]
    settings: Any
    has_holes: bool  # In the padding mask.


def why_not_inputs(inputs: Inputs, length: int) -> str | None:
    if length == 0 and inputs.get(MASK) is not None:
        return "its steps are given a mask, and it has no keys"
    for name, x in inputs.items():
        if name.startswith("output_") and x:
            return f"it is given {name}"
        # The tokenizer that finds stop strings is passed on to the model, which ignores it.
        if isinstance(x, bool | int | float | str | Cache | PreTrainedTokenizerBase | None):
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

    def __init__(self, key: Key, inputs: Inputs, cache: FixedCache) -> None:
        self.key, self.cache = key, cache
        self._replay: Callable[[], Any]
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

    def take_and_record(self, model: Any, inputs: Inputs, watch: HostWatch, recorder: Any) -> Any:
        """Takes this step under watch, and records the next if nothing was amiss."""
        self._feed(inputs)
        with watch, TensorMethods(watch):
            outputs = self._run(model)
        if watch.culprit:
            raise Declined(f"its steps wait for the host, in {watch.culprit}")
        if reason := self.cache.why_misused():
            raise Declined(reason)
        if Settings(model, watch.device).key != self.key.settings:
            raise Declined("its steps change the model's own attributes")
        if not self.key.has_holes:
            self.cache.look_at_masks()
        with TensorMethods(watch):
            self._replay = recorder.record(partial(self._run, model))
        return outputs

    def replay_with(self, inputs: Inputs) -> Any:
        self._feed(inputs)
        return self._replay()

    def _feed(self, inputs: Inputs) -> None:
        for name, x in self._tensors.items():
            if (given := inputs.get(name)) is not None:
                (x[:, : given.shape[1]] if name == MASK else x).copy_(given)

    def _run(self, model: Any) -> Any:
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
