"""Lets `from_pretrained` load quantised layers, whole or not at all, or quantise as it loads.

While it loads, `qweight` and `scale` are parameters, since only those are offloaded.
"""

from __future__ import annotations

import logging
import re
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantizer

from polykern._operator import Tensor
from polykern.models._hugging_face.stored_config import StoredConfig, config_of
from polykern.models._quantization.choosing import KINDS, Target, choose
from polykern.models._quantization.config import QuantizationConfig
from polykern.models._quantization.rounding import round_weight
from polykern.models._quantization.stored import (
    BITS,
    Quantized,
    Weight,
    appoint_witnesses,
    empty_stored,
    is_in_rwkv,
    quantized_weights,
)
from polykern.models._report import Report

_Config = StoredConfig  # Pickles name it so.


def register() -> None:
    register_quantizer("polykern")(_Quantizer)


class _Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: Any, **keywords: Any) -> None:
        super().__init__(quantization_config, **keywords)
        if not self.pre_quantized and not isinstance(quantization_config, QuantizationConfig):
            raise TypeError(
                "from_pretrained: quantization_config must be a polykern.models.QuantizationConfig "
                "for a checkpoint of floats, got one that describes a quantised model"
            )
        self._targets: dict[str, Target] = {}

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        return param_name in self._targets

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if target := self._targets.get(param_name):
            return BITS[target.scheme] / 8 + 4 / (target.group or max(target.weight.shape[-1], 1))
        return float(param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._targets)

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Where a model's checkpoints omit ".weight", the loader adds it to our names too."""
        ours = [WeightRenaming(rf"\.weight\.{x}$", f".{x}") for x in ("qweight", "scale")]
        return conversions + ours

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        if self.pre_quantized:
            _make_room(model, self.quantization_config)
        else:
            targets = choose(model, self.quantization_config.request, report := Report())
            self._targets = {f"{x.path}.{x.weight.name}": x for x in targets}
            report.swapped = {x.path: x.scheme for x in targets}
            logging.getLogger("polykern").info(f"polykern: {report}")
        # It calls this next after it has read the files, with what it found in them.
        expected = model.state_dict(keep_vars=True)
        model.mark_tied_weights_as_initialized = partial(self._after_reading, model, expected)

    def _after_reading(self, model: Any, expected: dict[str, Any], info: Any) -> None:
        _check_what_was_loaded(model, expected, info)
        # The parts of a fused projection come in floats if the first is not to be quantised.
        for key in self._targets.keys() - info.missing_and_mismatched():
            target = self._targets[key]
            floats = target.weight.module._parameters[target.weight.name]
            if floats is not None and not floats.is_meta:
                _store(target, floats.dtype, *_rounded(target, floats))
        self._targets = {}
        type(model).mark_tied_weights_as_initialized(model, info)

    def _process_model_after_weight_loading(self, model: Any, **__: object) -> None:
        del model.mark_tied_weights_as_initialized
        weights = quantized_weights(model)
        for _, weight in weights:
            for key, tensor in zip(weight.keys, weight.stored(), strict=True):
                if not tensor.requires_grad_(False).is_meta:
                    delattr(weight.module, key)
                    weight.module.register_buffer(key, tensor.detach())
        # torch rounds a product with few outputs, such as a router's, by its weight's alignment.
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.nbytes < 2**20:
                parameter.data = parameter.data.clone()
        appoint_witnesses(model)
        if weights:
            model.config.quantization_config = self.quantization_config = config_of(weights)
        else:
            self.remove_quantization_config(model)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        from polykern.models import dequantize

        dequantize(model)
        return model


class _Quantize(ConversionOps):
    def __init__(self, targets: dict[str, Target]) -> None:
        self.targets = targets

    def convert(self, tensors: dict[str, Any], *_: Any, **keywords: Any) -> dict[str, Any]:
        """A weight of the wrong shape stays in floats, and is then reported as mismatched."""
        converted = {}
        for key, value in tensors.items():
            floats, target = value[0] if isinstance(value, list) else value, self.targets.get(key)
            if target is None or not _fits(floats, target.weight):
                converted[key] = value
                continue
            stored = _rounded(target, floats)
            # Only room for them, since the loader puts them in place or on the disk.
            _store(target, floats.dtype, *[x.to("meta") for x in stored])
            names = [f"{target.path}.{leaf}" for leaf in target.weight.keys]
            converted |= dict(zip(names, stored, strict=True))
            keywords["missing_keys"].discard(key)
        return converted


def _fits(floats: Tensor, weight: Weight) -> bool:
    expected = getattr(weight.module, weight.name)
    if type(expected) is not nn.Parameter:
        raise ValueError("QuantizationConfig can't quantise a model that is being sharded")
    return bool(floats.shape == expected.shape)


def _rounded(target: Target, floats: Tensor) -> tuple[Tensor, Tensor]:
    if not floats.is_floating_point():
        raise ValueError(f"{target.path} must hold floats to be quantised, got {floats.dtype}")
    return round_weight(target.weight.oriented(floats.detach()), BITS[target.scheme], target.group)


def _store(target: Target, dtype: torch.dtype, qweight: Tensor, scale: Tensor) -> None:
    weight = target.weight
    weight.store(target.scheme, qweight, scale, target.is_in_rwkv)
    weight.module.dtype = dtype
    for key, tensor in zip(weight.keys, (qweight, scale), strict=True):
        setattr(weight.module, key, nn.Parameter(tensor, requires_grad=False))


def _make_room(model: Any, config: StoredConfig) -> None:
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    for stored, name, scheme, shape, groups in config.entries():
        # It may have been saved with a head and be loaded without, or the other way round.
        paths = [stored, stored.removeprefix(prefix), prefix + stored]
        path = next((x for x in paths if x in modules), "")
        kind = next((x for x in KINDS if name in x.prefixes and x.is_one(modules[path])), None)
        floats = modules[path]._parameters.get(name)
        # One whose size has changed, as with a new num_labels, stays plain and is mismatched.
        if not kind or floats is None or list(Weight(kind, modules[path], name).shape) != shape:
            continue
        module, dtype = modules[path], floats.dtype
        if not isinstance(module, Quantized) and (reason := kind.why_not(module)):
            raise ValueError(f"quantization_config lists {path} as quantised, but {reason}")
        # Some layers of a 16-bit model overflow unless they are float32.
        for pattern, kept in model._get_dtype_plan(dtype).items():
            if re.search(pattern.replace("*", ".*"), f"{path}.{name}"):
                dtype = kept
        target = Target(path, Weight(kind, module, name), scheme, None, is_in_rwkv(model, path))
        _store(target, dtype, *empty_stored(floats, tuple(shape), BITS[scheme], groups))


def _check_what_was_loaded(model: Any, expected: dict[str, Any], info: Any) -> None:
    weights = quantized_weights(model)
    info.unexpected_keys -= {f"{path}.{weight.name}" for path, weight in weights}  # Placeholders.

    # transformers 5.17 checks no shape in a quantised checkpoint.
    for name, tensor in model.state_dict().items():
        if name in expected and tensor.shape != expected[name].shape:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, expected[name])
            info.mismatched_keys.add((name, tensor.shape, expected[name].shape))
    # Stored codes that had no quantised layer to go to.
    for key in info.missing_keys & expected.keys():
        path, _, name = key.rpartition(".")
        prefixes = [x.prefixes[name] for x in KINDS if name in x.prefixes]
        if any(f"{path}.{x}qweight" in info.unexpected_keys for x in prefixes):
            info.missing_keys.remove(key)
            info.mismatched_keys.add((key, torch.Size([0, 0]), expected[key].shape))

    absent = info.missing_and_mismatched()
    for path, weight in weights:
        for leaf, tensor in zip(weight.keys, weight.stored(), strict=True):
            like = expected.get(key := f"{path}.{leaf}", tensor)
            if key in absent or tensor.dtype != like.dtype:
                raise ValueError(
                    f"quantization_config lists {path} as quantised, so the checkpoint must hold "
                    f"{key} as {like.dtype} {list(like.shape)}, and it does not"
                )
