"""Takes the model's calls in one run of transformers' sampling loop, and replays those it can."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import Cache

from polykern.models._declining import decline
from polykern.models._hugging_face.generation import graphs
from polykern.models._hugging_face.generation.cache import (
    FixedCache,
    is_one_run,
    length_of,
    why_not_cache,
)
from polykern.models._hugging_face.generation.settings import Settings, why_not_model
from polykern.models._hugging_face.generation.step import (
    MASK,
    Declined,
    Inputs,
    Key,
    Step,
    signature_of,
    why_not_inputs,
)

# A capture costs about two ordinary steps, so it is not worth it for fewer than these.
_FEWEST_STEPS = 4
# A longer text gets a larger cache and a new graph after so many tokens.
_MOST_ROOM = 1024
# A cache is kept for the next call if it takes at most this share of the device's memory.
_KEPT_SHARE = 1 / 16


@dataclass
class _Kept:
    recorder: Any = None
    step: Step | None = None


_kept: WeakKeyDictionary[Any, _Kept] = WeakKeyDictionary()


def release(model: Any) -> None:
    _kept.pop(model, None)


class Loop:
    """A context whose value is the model, but for what calling it does."""

    def __init__(self, model: Any, prompt_length: int, options: dict[str, Any]) -> None:
        self.model, config = model, options["generation_config"]
        self._steps_left: int = config.max_length - prompt_length
        self._runs_other_code = any(
            not type(x).__module__.startswith("transformers.")
            for callback in _callbacks(options)
            for x in (callback, *filter(callable, getattr(callback, "__dict__", {}).values()))
        )
        self._is_ordinary = bool(config.disable_compile)
        # No other thread finds it meanwhile.
        self._kept = _kept.pop(model, _Kept())
        self._settings: Settings | None = None
        self._served: Any = None  # The loop's cache, while it holds views of ours.
        self._length = 0

    def __enter__(self) -> Any:
        cls: Any = type(self.model)
        stand_in = object.__new__(_stand_in_for(cls))
        stand_in.__dict__ = vars(self.model)
        object.__setattr__(stand_in, "_polykern_loop", self)
        return stand_in

    def __exit__(self, *_: object) -> None:
        step = self._kept.step
        if step and step.cache.nbytes > _most_bytes(self._kept.recorder.device):
            self._kept.step = None  # The loop's cache may then keep its views.
        self._stop_serving()
        _kept[self.model] = self._kept

    def may_run_ahead(self) -> bool:
        """Whether the loop may queue a step before it knows that the last one ended the text."""
        return not (self._is_ordinary or self._runs_other_code or why_not_model(self.model))

    def call(self, **inputs: Any) -> Any:
        self._steps_left -= 1
        if not self._is_ordinary:
            try:
                if (outputs := self._decode(inputs)) is not None:
                    return outputs
            except Declined as reason:
                decline(self.model, "generate", str(reason))
                self._is_ordinary = True
        self._stop_serving()
        return self.model(**inputs)

    def _stop_serving(self) -> None:
        if self._served is not None and self._kept.step:
            self._kept.step.cache.take_back(self._served)
        self._served = None

    def _decode(self, inputs: Inputs) -> Any:
        """None if there is no graph yet, and too few steps are left to make one."""
        given = next((x for x in inputs.values() if isinstance(x, Cache)), None)
        step = self._kept.step
        if step and self._may_go_on(step, inputs, given):
            outputs = step.replay_with(inputs)
        else:
            key, settings = self._examine(inputs, given)
            room = min(self._steps_left, _MOST_ROOM)
            if (step := self._kept.step) and self._may_reuse(step, key, given, room):
                step.load(given, self._length)
                outputs = step.replay_with(inputs)
            elif room >= _FEWEST_STEPS:
                step = self._kept.step = self._served = None  # Frees its memory first.
                step, outputs = self._capture(key, settings, inputs, given, room)
                self._kept.step = step
            else:
                return None
        self._served, self._length = given, self._length + 1
        step.cache.lend(given, self._length)
        outputs = copy(outputs)
        for name in [name for name, x in outputs.items() if isinstance(x, Cache)]:
            outputs[name] = given
        return outputs

    def _may_go_on(self, step: Step, inputs: Inputs, given: Any) -> bool:
        if given is None or given is not self._served or not self._settings:
            return False
        if self._length >= step.cache.capacity or why_not_inputs(inputs, self._length):
            return False
        return signature_of(inputs) == step.key.signature and (
            not self._runs_other_code
            or (self._settings.still_hold() and step.cache.is_lent_to(given))
        )

    def _may_reuse(self, step: Step, key: Key, given: Any, room: int) -> bool:
        least_room = min(room, _MOST_ROOM // 8)
        is_free = self._served is None
        return is_free and step.key == key and step.cache.suits(given, self._length, least_room)

    def _examine(self, inputs: Inputs, given: Any) -> tuple[Key, Settings]:
        if given is None:
            raise Declined("it has no cache of transformers' own kind")
        if reason := why_not_cache(given) or why_not_model(self.model):
            raise Declined(reason)
        device = next(x.device for x in inputs.values() if torch.is_tensor(x))
        self._length, self._settings = length_of(given), Settings(self.model, device)
        if reason := why_not_inputs(inputs, self._length) or self._settings.why_not():
            raise Declined(reason)
        if not (self._kept.recorder and self._kept.recorder.serves(device)):
            self._kept = _Kept(graphs.RECORDERS[device.type](device))
        has_holes = inputs.get(MASK) is not None and not is_one_run(inputs[MASK])
        return Key(signature_of(inputs), self._settings.key, has_holes), self._settings

    def _capture(
        self, key: Key, settings: Settings, inputs: Inputs, given: Any, room: int
    ) -> tuple[Step, Any]:
        recorder = self._kept.recorder
        watch = graphs.HostWatch(recorder.device, settings.tensors)
        try:
            step = Step(key, inputs, FixedCache(given, self._length, room, recorder.device))
            step.load(given, self._length)
            return step, step.take_and_record(self.model, inputs, watch, recorder)
        except Exception as error:
            # The loop's own cache is untouched. With the model as it was, its step can still run.
            watch.undo_writes()
            settings.restore()
            if isinstance(error, Declined):
                raise
            raise Declined(f"a step on a fixed cache raises {error!r}") from error


def _callbacks(options: dict[str, Any]) -> Iterator[Any]:
    yield from options.get("logits_processor") or ()
    yield from options.get("stopping_criteria") or ()
    yield from filter(None, [options.get("streamer")])


def _most_bytes(device: torch.device) -> float:
    is_gpu = device.type == "cuda"
    return _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if is_gpu else 2**30


@cache
def _stand_in_for(cls: Any) -> Any:
    def call(self: Any, **inputs: Any) -> Any:
        return self._polykern_loop.call(**inputs)

    def prefill(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._polykern_loop.model._prefill(*arguments, **keywords)

    members = {"__slots__": ("_polykern_loop",), "__call__": call, "_prefill": prefill}
    return type(cls)(cls.__name__, (cls,), members | {"__module__": cls.__module__})
