"""Replays the decoding steps of transformers' own `generate` loop from a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from transformers import GenerationMixin

from polykern.models._declining import decline, report_to
from polykern.models._hugging_face.generation import graphs
from polykern.models._hugging_face.generation.loop import Loop, release
from polykern.models._report import Report

_MARK = "_polykern_generate"
_OTHER_LOOPS = {"_beam_search": "it searches beams", "_assisted_decoding": "it has an assistant"}


def register() -> None:
    """`generate` looks its loops up on the class, and an accelerated model's class may be ours."""
    GenerationMixin._sample = _replaying(GenerationMixin._sample)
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
        with Loop(self, input_ids.shape[1], keywords) as stand_in:
            return sample(stand_in, input_ids, *arguments, **keywords)

    return replaying


def _declining(loop: Callable[..., Any], reason: str) -> Callable[..., Any]:
    @wraps(loop)
    def declining(self: Any, input_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_served(self, input_ids):
            decline(self, "generate", reason)
        return loop(self, input_ids, *arguments, **keywords)

    return declining
