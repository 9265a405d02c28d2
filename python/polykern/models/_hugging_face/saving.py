"""Makes `save_pretrained` describe the quantised layers that a model has when it is saved.

Nothing else can: `quantize` may have been given a part of the model or a wrapper around it, and
other models may share its configuration.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from polykern._operator import Tensor
from polykern.models._hugging_face.quantizer import config_of
from polykern.models._linear import QuantizedLinear
from polykern.models._report import Report

_KEY = "quantization_config"


def register() -> None:
    save = PreTrainedModel.save_pretrained

    @wraps(save)
    def saving(model: Any, *arguments: Any, **keywords: Any) -> Any:
        layers, recorded = _quantised_layers(model), vars(model.config).get(_KEY)
        method = (
            recorded.get("quant_method")
            if isinstance(recorded, dict)
            else getattr(recorded, "quant_method", None)
        )
        if not layers and method != "polykern":
            return save(model, *arguments, **keywords)

        call = inspect.signature(save).bind(model, *arguments, **keywords)
        with ExitStack() as stack:
            stack.callback(_record(model.config, layers))
            for layer in layers.values():
                stack.enter_context(layer.register_state_dict_post_hook(_add_placeholder))
            if (state := call.arguments.get("state_dict")) is not None:
                call.arguments["state_dict"] = state = dict(state)
                for name in layers:
                    _add_placeholder(None, state, f"{name}.")
            return save(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = saving


def record_quantisation(model: Any, report: Report) -> None:
    if isinstance(model, PreTrainedModel) and report.swapped:
        report._undo.append(_record(model.config, _quantised_layers(model)))


def _quantised_layers(model: Any) -> dict[str, QuantizedLinear]:
    return {name: x for name, x in model.named_modules() if isinstance(x, QuantizedLinear)}


def _record(config: Any, layers: dict[str, QuantizedLinear]) -> Callable[[], None]:
    """Returns what takes it back."""
    before = vars(config).get(_KEY)
    _set(config, config_of(layers) if layers else None)
    return partial(_set, config, before)


def _set(config: Any, value: Any) -> None:
    vars(config).pop(_KEY, None)
    if value is not None:
        setattr(config, _KEY, value)


def _add_placeholder(_: Any, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """Without polykern, transformers would draw a missing weight. It refuses a mismatched one."""
    if f"{prefix}qweight" in state:
        state[f"{prefix}weight"] = torch.empty(0, 0)
