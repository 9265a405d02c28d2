"""Replays the decoding steps of transformers' own `generate` loop from a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from transformers import GenerationMixin
from transformers.generation import utils

from polykern.models._declining import decline, report_to
from polykern.models._hugging_face.generation import graphs
from polykern.models._hugging_face.generation.loop import Loop, release
from polykern.models._report import Report

_MARK = "_polykern_generate"
_OTHER_LOOPS = {"_beam_search": "it searches beams", "_assisted_decoding": "it has an assistant"}
_running: ContextVar[Loop | None] = ContextVar("polykern_generation_loop", default=None)


def register() -> None:
    """`generate` looks its loops up on the class, and an accelerated model's class may be ours."""
    GenerationMixin._sample = _replaying(GenerationMixin._sample)
    if check := getattr(utils, "DeferredStopCheck", None):
        check.is_supported = staticmethod(_deferring(check.is_supported))
    for name, reason in _OTHER_LOOPS.items():
        setattr(GenerationMixin, name, _declining(getattr(GenerationMixin, name), reason))


def mark_generators(model: Any, report: Report) -> None:
    for name, module in model.named_modules():
        if isinstance(module, GenerationMixin) and _MARK not in vars(module):
            # Pickles name the function, and importing its module registers our loop.
            setattr(module, _MARK, mark_generators)
            report_to(report, name, module)
            report._undo += [partial(delattr, module, _MARK), partial(release, module)]


def _is_served(model: Any, input_ids: Any) -> bool:
    return _MARK in vars(model) and input_ids.device.type in graphs.RECORDERS


def _replaying(sample: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sample)
    def replaying(self: Any, input_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _is_served(self, input_ids) or "generation_config" not in keywords:
            return sample(self, input_ids, *arguments, **keywords)
        token = _running.set(loop := Loop(self, input_ids.shape[1], keywords))
        try:
            with loop as stand_in:
                return sample(stand_in, input_ids, *arguments, **keywords)
        finally:
            _running.reset(token)

    return replaying


def _deferring(is_supported: Callable[..., bool]) -> Callable[..., bool]:
    """transformers can ask whether to stop one step late, so that the GPU never waits for it."""

    @wraps(is_supported)
    def deferring(
        device: Any, cache: Any, cache_is_returned: bool, *more: Any, **keywords: Any
    ) -> bool:
        if is_supported(device, cache, cache_is_returned, *more, **keywords):
            return True
        if device.type != "cuda" or cache_is_returned or keywords.get("is_assistant", True):
            return False
        loop = _running.get()
        return loop is not None and loop.may_run_ahead()

    return deferring


def _declining(loop: Callable[..., Any], reason: str) -> Callable[..., Any]:
    @wraps(loop)
    def declining(self: Any, input_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_served(self, input_ids):
            decline(self, "generate", reason)
        return loop(self, input_ids, *arguments, **keywords)

    return declining
