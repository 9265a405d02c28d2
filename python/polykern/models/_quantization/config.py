from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from polykern.models._quantization.choosing import checked_request


class QuantizationConfig:
    """As `from_pretrained`'s `quantization_config`, it quantises each weight as that is read.

    `QuantizationConfig(scheme, *, group_size=None, include=None, exclude=None)` takes the arguments
    of `quantize`, and gives the same model.
    """

    quant_method = "polykern"

    def __init__(
        self,
        scheme: str,
        *,
        group_size: int | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
    ) -> None:
        self.request = checked_request("QuantizationConfig", scheme, group_size, include, exclude)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method} | self._arguments()

    def __repr__(self) -> str:
        given = [f"{name}={x!r}" for name, x in self._arguments().items() if x is not None]
        return f"QuantizationConfig({', '.join(given)})"

    def _arguments(self) -> dict[str, Any]:
        return {name: x for name, x in self.request._asdict().items() if name != "function"}
