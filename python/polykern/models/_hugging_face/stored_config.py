"""The `quantization_config` of a saved model."""

from __future__ import annotations

from collections import Counter
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from polykern.models._quantization.stored import BITS, Weight

_VERSIONS = (1, 2)


@register_quantization_config("polykern")
class StoredConfig(QuantizationConfigMixin):
    """`layers` holds N, K and any number of groups, by module name.

    Version 2 adds `experts`, with E before those sizes, by the weight's name, and `schemes` for the
    modules that do not have `scheme`. A model that needs neither is saved as version 1.
    """

    def __init__(
        self,
        scheme: str = "",
        layers: Any = None,
        experts: Any = None,
        schemes: Any = None,
        format_version: int = 1,
        **_: object,
    ) -> None:
        version = format_version
        _require("format_version", version, version in _VERSIONS, "1 or 2, or polykern is too old")
        _require_scheme("scheme", scheme)
        self.quant_method = "polykern"
        self.format_version, self.scheme, self.layers = version, scheme, layers
        _require_sizes("layers", layers, "N, K")
        if version > 1:
            self.experts, self.schemes = experts, schemes
            _require_sizes("experts", experts, "E, N, K")
            _require("schemes", schemes, isinstance(schemes, dict), "a mapping from names")
            for name, own in schemes.items():
                _require_scheme(f"schemes[{name!r}]", own)

    def entries(self) -> list[tuple[str, str, str, list[int], int | None]]:
        """Each weight's module name, own name, scheme, shape and number of groups."""
        listed = [(path, "weight", 2, sizes) for path, sizes in self.layers.items()]
        for key, sizes in getattr(self, "experts", {}).items():
            path, _, name = key.rpartition(".")
            listed.append((path, name, 3, sizes))
        schemes = getattr(self, "schemes", {})
        return [
            (path, name, schemes.get(path, self.scheme), sizes[:axes], [*sizes, None][axes])
            for path, name, axes, sizes in listed
        ]


# transformers compares the names when both are given, and then warns that it uses the stored one.
StoredConfig.__name__ = "QuantizationConfig"


def config_of(weights: list[tuple[str, Weight]]) -> StoredConfig:
    layers, experts = {}, {}
    for path, weight in weights:
        sizes = [*weight.shape, *weight.stored()[1].shape[len(weight.shape) - 1 :]]
        if weight.name == "weight":
            layers[path] = sizes
        else:
            experts[f"{path}.{weight.name}"] = sizes
    schemes = {path: weight.module.scheme for path, weight in weights}
    scheme = Counter(schemes.values()).most_common(1)[0][0]
    others = {path: own for path, own in schemes.items() if own != scheme}
    return StoredConfig(scheme, layers, experts, others, 2 if experts or others else 1)


def _require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"quantization_config: {name} must be {expected}, got {value!r}")


def _require_scheme(name: str, scheme: object) -> None:
    _require(name, scheme, scheme in tuple(BITS), f"one of {tuple(BITS)}")


def _require_sizes(name: str, listed: Any, axes: str) -> None:
    _require(name, listed, isinstance(listed, dict), "a mapping from names to sizes")
    for key, sizes in listed.items():
        is_list = isinstance(sizes, list) and len(sizes) - axes.count(",") in (1, 2)
        holds = is_list and all(type(size) is int and size >= 0 for size in sizes)
        _require(f"{name}[{key!r}]", sizes, holds, f"[{axes}] or [{axes}, groups]")
