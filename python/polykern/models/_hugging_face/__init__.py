"""What is particular to transformers. Importing this registers our implementations with it."""

from __future__ import annotations

from typing import Any

from polykern.models._hugging_face import (
    by_name,
    experts,
    functions,
    generation,
    quantized_experts,
    quantizer,
    routers,
    saving,
)
from polykern.models._hugging_face.generation.loop import release
from polykern.models._hugging_face.saving import record_quantisation
from polykern.models._report import Report

__all__ = ["record_quantisation", "release", "swap_operators"]

by_name.register()
generation.register()
quantized_experts.register()
quantizer.register()
saving.register()


def swap_operators(model: Any, report: Report) -> None:
    functions.swap_functions(model, report)
    experts.swap_experts(model, report)
    routers.swap_routers(model, report)
    generation.mark_generators(model, report)
