"""Lets `from_pretrained` load quantised layers, whole or not at all."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from polykern.models._linear import BITS, QuantizedLinear, parent_of, replace_layer

_FORMAT_VERSION = 1


def config_of(layers: dict[str, QuantizedLinear]) -> _Config:
    if len(schemes := {layer.scheme for layer in layers.values()}) > 1:
        raise ValueError(
            f"save_pretrained: the quantised layers must have one scheme, got {sorted(schemes)}"
        )
    shapes = {
        name: [x.out_features, x.in_features, *x.scale.shape[1:]] for name, x in layers.items()
    }
    return _Config(schemes.pop(), shapes)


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
        for stored, sizes in self.quantization_config.layers.items():
            # It may have been saved with a head and be loaded without, or the other way round.
            names = [stored, stored.removeprefix(prefix), prefix + stored]
            name = next((x for x in names if x in modules), "")
            # One whose size has changed, as with a new num_labels, stays plain and is mismatched.
            if _shape_of(modules[name]) == sizes[:2]:
                replace_layer(model, name, _empty_layer(model, name, scheme, sizes))

        # The loader splits a fused projection by its parts' sizes, which it seeks among parameters.
        model.get_parameter = partial(_parameter_or_buffer, model)
        # It calls this next after it has read the files, with what it found in them.
        expected = model.state_dict(keep_vars=True)
        model.mark_tied_weights_as_initialized = partial(_check_what_was_loaded, model, expected)

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Where a model's checkpoints omit ".weight", the loader adds it to our names too."""
        ours = [WeightRenaming(rf"\.weight\.{x}$", f".{x}") for x in ("qweight", "scale")]
        return conversions + ours

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        del model.get_parameter, model.mark_tied_weights_as_initialized
        # torch rounds a product with few outputs, such as a router's, by its weight's alignment.
        for parameter in model.parameters():
            if (
                type(parameter) is torch.nn.Parameter
                and parameter.is_cpu
                and parameter.nbytes < 2**20
            ):
                parameter.data = parameter.data.clone()


def _shape_of(layer: Any) -> list[int] | None:
    if isinstance(layer, Conv1D):
        return list(layer.weight.shape[::-1])
    return list(layer.weight.shape) if isinstance(layer, torch.nn.Linear) else None


def _empty_layer(model: Any, name: str, scheme: str, sizes: list[int]) -> QuantizedLinear:
    layer, bits, (channels, size, *groups) = model.get_submodule(name), BITS[scheme], sizes
    codes, dtype = torch.int8 if bits == 8 else torch.uint8, layer.weight.dtype
    qweight = layer.weight.new_empty((channels, size * bits // 8), dtype=codes)
    scale = layer.weight.new_empty((channels, *groups), dtype=torch.float32)
    # Some layers of a 16-bit model overflow unless they are float32.
    for pattern, kept in model._get_dtype_plan(dtype).items():
        if re.search(pattern.replace("*", ".*"), f"{name}.weight"):
            dtype = kept
    return QuantizedLinear(scheme, qweight, scale, layer.bias, dtype, parent_of(model, name))


def _parameter_or_buffer(model: Any, name: str) -> Any:
    if name.endswith((".qweight", ".scale")):
        path, _, leaf = name.rpartition(".")
        return getattr(model.get_submodule(path), leaf)
    return type(model).get_parameter(model, name)


def _check_what_was_loaded(model: Any, expected: dict[str, Any], info: Any) -> None:
    layers = [name for name, x in model.named_modules() if isinstance(x, QuantizedLinear)]
    info.unexpected_keys -= {f"{name}.weight" for name in layers}  # The placeholders.

    # transformers 5.17 checks no shape in a quantised checkpoint.
    for name, tensor in model.state_dict().items():
        if name in expected and tensor.shape != expected[name].shape:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, expected[name])
            info.mismatched_keys.add((name, tensor.shape, expected[name].shape))
    # Stored codes that had no quantised layer to go to.
    for name in [
        x.removesuffix(".qweight") for x in info.unexpected_keys if x.endswith(".qweight")
    ]:
        if (weight := f"{name}.weight") in info.missing_keys:
            info.missing_keys.remove(weight)
            info.mismatched_keys.add((weight, torch.Size([0, 0]), expected[weight].shape))

    absent = info.missing_and_mismatched()
    for key in (f"{name}.{leaf}" for name in layers for leaf in ("qweight", "scale")):
        if key in absent or model.get_parameter(key).dtype != expected[key].dtype:
            raise ValueError(
                f"quantization_config lists {key.rpartition('.')[0]} as quantised, so the "
                f"checkpoint must hold {key} as {expected[key].dtype} {list(expected[key].shape)}, "
                "and it does not"
            )
    type(model).mark_tied_weights_as_initialized(model, info)
