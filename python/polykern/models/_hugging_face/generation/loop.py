"""Takes the model's calls in one run of transformers' sampling loop, and replays those it can."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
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
    Inputs,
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
    device: torch.device
    recorder: Any
    step: Step | None = None


_kept: WeakKeyDictionary[Any, _Kept] = WeakKeyDictionary()


def release(model: Any) -> None:
    _kept.pop(model, None)


class _Declined(Exception):
    pass


class Loop:
    """A context whose value is the model, but for what calling it does."""

    def __init__(self, model: Any, prompt_length: int, options: dict[str, Any]) -> None:
        self.model, self._config = model, options["generation_config"]
        self._steps_left: int = self._config.max_length - prompt_length
        self._runs_other_code = any(
            not type(x).__module__.startswith("transformers.")
            for callback in _callbacks(options)
            for x in (callback, *filter(callable, getattr(callback, "__dict__", {}).values()))
        )
        self._is_ordinary = bool(self._config.disable_compile)
        # No other thread finds it meanwhile.
        self._kept = _kept.pop(model, None)
        self._settings: Settings | None = None
        self._served: Any = None  # The loop's cache, while it holds views of ours.
        self._length = 0

    def __enter__(self) -> Any:
        stand_in = object.__new__(_stand_in_for(type(self.model)))
        stand_in.__dict__ = vars(self.model)
        object.__setattr__(stand_in, "_polykern_loop", self)
        return stand_in

    def __exit__(self, *_: object) -> None:
        if not (kept := self._kept):
            return
        if kept.step and kept.step.cache.nbytes > _most_bytes(kept.device):
            kept.step = None  # The loop's cache may then keep its views.
        elif self._config.return_dict_in_generate or hasattr(self._served, "_is_user_defined"):
            self._stop_serving()
        _kept[self.model] = kept

    def may_run_ahead(self) -> bool:
        """Whether the loop may queue a step before it knows that the last one ended the text."""
        return not (self._is_ordinary or self._runs_other_code or why_not_model(self.model))

    def call(self, **inputs: Any) -> Any:
        self._steps_left -= 1
        if not self._is_ordinary:
            try:
                if (outputs := self._decode(inputs)) is not None:
                    return outputs
            except _Declined as reason:
                decline(self.model, "generate", str(reason))
                self._is_ordinary = True
        self._stop_serving()
        return self.model(**inputs)

    def _stop_serving(self) -> None:
        if self._served is not None and self._kept and self._kept.step:
            self._kept.step.cache.take_back(self._served)
        self._served = None

    def _decode(self, inputs: Inputs) -> Any:
        given = next((x for x in inputs.values() if isinstance(x, Cache)), None)
        if self._may_go_on(inputs, given):
            assert self._kept and (step := self._kept.step) and step.replay
            step.feed(inputs)
            outputs = step.replay()
        elif (outputs := self._start(inputs, given)) is None:
            return None
        assert self._kept and self._kept.step
        self._served, self._length = given, self._length + 1
        self._kept.step.cache.lend(given, self._length)
        outputs = copy(outputs)
        for name in [name for name, x in outputs.items() if isinstance(x, Cache)]:
            outputs[name] = given
        return outputs

    def _may_go_on(self, inputs: Inputs, given: Any) -> bool:
        if given is None or given is not self._served:
            return False
        assert self._kept and (step := self._kept.step) and self._settings
        return (
            self._length < step.cache.capacity
            and not why_not_inputs(inputs, self._length)
            and signature_of(inputs) == step.key[0]
            and not (
                self._runs_other_code
                and not (self._settings.still_hold() and step.cache.is_lent_to(given))
            )
        )

    def _start(self, inputs: Inputs, given: Any) -> Any:
        """Takes a step on a kept graph or a new one, or returns None if too few steps are left."""
        if given is None:
            raise _Declined("it has no cache of transformers' own kind")
        if reason := why_not_cache(given) or why_not_model(self.model):
            raise _Declined(reason)
        mask, self._length = inputs.get(MASK), length_of(given)
        device = next(x.device for x in inputs.values() if torch.is_tensor(x))
        self._settings = settings = Settings(self.model, device)
        if reason := why_not_inputs(inputs, self._length) or settings.why_not():
            raise _Declined(reason)

        if not self._kept or self._kept.device != device or not self._kept.recorder.is_current():
            self._kept = _Kept(device, graphs.RECORDERS[device.type](device))
        has_holes = mask is not None and not is_one_run(mask)
        kept, key = self._kept, (signature_of(inputs), settings.key, has_holes)
        room = min(self._steps_left, _MOST_ROOM)
        if (step := kept.step) and self._served is None and step.key == key:
            if step.cache.suits(given, self._length, min(room, _MOST_ROOM // 8)):
                assert step.replay
                step.load(given, self._length)
                step.feed(inputs)
                return step.replay()
        if room < _FEWEST_STEPS:
            return None
        kept.step = step = self._served = None
        watch = graphs.HostWatch(device, settings.tensors)
        try:
            return self._capture(kept, key, watch, inputs, given, room)
        except Exception as error:
            # The loop's own cache is untouched, so with the model as it was, its step can still run.
            watch.undo_writes()
            settings.restore()
            if isinstance(error, _Declined):
                raise
            raise _Declined(f"a step on a fixed cache raises {error!r}") from error

    def _capture(
        self, kept: _Kept, key: Any, watch: graphs.HostWatch, inputs: Inputs, given: Any, room: int
    ) -> Any:
        step = Step(key, inputs, FixedCache(given, self._length, room, kept.device))
        step.load(given, self._length)
        step.feed(inputs)
        with watch, graphs.TensorMethods(watch):
            outputs = step.run(self.model)
        if watch.culprit:
            raise _Declined(f"its steps wait for the host, in {watch.culprit}")
        if reason := step.cache.why_misused():
            raise _Declined(reason)
        if Settings(self.model, kept.device).key != key[1]:
            raise _Declined("its steps change the model's own attributes")
        if not key[2]:
            step.cache.look_at_masks()
        with graphs.TensorMethods(watch):
            step.replay = kept.recorder.record(partial(step.run, self.model))
        kept.step = step
        return outputs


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
