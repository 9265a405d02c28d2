"""Lets `save_pretrained` and `from_pretrained` carry quantised layers."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from polykern.models._linear import BITS, QuantizedLinear
from polykern.models._report import Report

_FORMAT_VERSION = 1


def record_quantisation(model: Any, report: Report) -> None:
    if not isinstance(model, PreTrainedModel) or not report.swapped:
        return
    layers = {name: model.get_submodule(name) for name in report.swapped}
    shapes = {
        name: [x.out_features, x.in_features, *x.scale.shape[1:]] for name, x in layers.items()
    }
    model.config.quantization_config = _Config(next(iter(report.swapped.values())), shapes)
    report._undo.append(partial(delattr, model.config, "quantization_config"))


@register_quantization_config("polykern")
class _Config(QuantizationConfigMixin):
    """`layers` holds N, K and any number of groups, by module name."""

    def __init__(
        self,
        scheme: str = "",
        layers: dict[str, list[int]] | None = None,
        format_version: int = _FORMAT_VERSION,
        **_: object,
    ) -> None:
        for name, value, fits, expected in (
            ("format_version", format_version, format_version == 1, "1, or polykern is too old"),
            ("scheme", scheme, scheme in tuple(BITS), f"one of {tuple(BITS)}"),
            ("layers", layers, isinstance(layers, dict), "a mapping from names to sizes"),
        ):
            if not fits:
                raise ValueError(f"quantization_config: {name} must be {expected}, got {value!r}")
        for name, sizes in (layers or {}).items():
            is_list = isinstance(sizes, list) and len(sizes) in (2, 3)
            if not is_list or any(type(size) is not int or size < 0 for size in sizes):
                raise ValueError(
                    f"quantization_config: layers[{name!r}] must be [N, K] or [N, K, groups], "
                    f"got {sizes!r}"
                )
        self.quant_method = "polykern"
        self.format_version, self.scheme, self.layers = format_version, scheme, layers


@register_quantizer("polykern")
class _Quantizer(HfQuantizer):
    requires_calibration = True  # That is, it only loads what `quantize` made.
    is_trainable = True
    is_compileable = True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        scheme, prefix = self.quantization_config.scheme, f"{model.base_model_prefix}."
        modules = dict(model.named_modules())
        for stored, (channels, size, *groups) in self.quantization_config.layers.items():
            # It may have been saved with a head and be loaded without, or the other way round.
            names = [
                x for x in (stored, stored.removeprefix(prefix), prefix + stored) if x in modules
            ]
            if not names:
                continue
            layer, bits = modules[names[0]], BITS[scheme]
            codes = torch.int8 if bits == 8 else torch.uint8
            qweight = layer.weight.new_empty((channels, size * bits // 8), dtype=codes)
            scale = layer.weight.new_empty((channels, *groups), dtype=torch.float32)
            quantised = QuantizedLinear(scheme, qweight, scale, layer.bias, layer.weight.dtype)
            model.set_submodule(names[0], quantised)
