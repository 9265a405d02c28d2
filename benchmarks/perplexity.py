"""`python -m benchmarks.perplexity`: what each quantisation scheme costs a real model."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import polykern as pk
from benchmarks.workload import Tensor

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_WINDOW = 512
_Scheme = Callable[[Tensor], Callable[[Tensor], Tensor]]


def _scheme(
    function: Callable[..., Tensor], bits: int = 8, group_size: int | None = None
) -> _Scheme:
    def layer(weight: Tensor) -> Callable[[Tensor], Tensor]:
        qweight, scale = pk.quantize_weight(weight, bits=bits, group_size=group_size)
        return partial(function, qweight=qweight, scale=scale)

    return layer


SCHEMES: dict[str, _Scheme] = {
    "float32": lambda weight: partial(torch.nn.functional.linear, weight=weight),
    "weight-only int8": _scheme(pk.weight_only_linear),
    "weight-only int8, groups of 64": _scheme(pk.weight_only_linear, 8, 64),
    "weight-only int4": _scheme(pk.weight_only_linear, 4),
    "weight-only int4, groups of 64": _scheme(pk.weight_only_linear, 4, 64),
    "weight-only int4, groups of 32": _scheme(pk.weight_only_linear, 4, 32),
    "a8w8": _scheme(pk.a8w8_linear),
}


@torch.no_grad()
def perplexity(scheme: str, windows: int = 32) -> float:
    """On the start of Python's language reference, with every linear of the blocks replaced."""
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = SCHEMES[scheme](module.weight)
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(_MODEL)(
        text, return_tensors="pt", verbose=False
    ).input_ids
    pieces = tokens[:, : windows * _WINDOW].split(_WINDOW, 1)
    return math.exp(sum(model(piece, labels=piece).loss.item() for piece in pieces) / len(pieces))


if __name__ == "__main__":
    for name in SCHEMES:
        print(f"| {name} | {perplexity(name):.2f} |", flush=True)
