"""transformers' stacked experts, with their weights in the stored format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import wraps
from itertools import pairwise
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel

from polykern._operator import Tensor
from polykern.models._hugging_face.experts import (
    are_experts,
    float_stack,
    run_in_steps,
    run_layer,
    why_not_permute,
    why_unknown,
)
from polykern.models._quantization.choosing import KINDS
from polykern.models._quantization.stored import Quantized, Weight


class Experts(Quantized):
    """Each `[E,N,K]` stack has its own `qweight` and `scale`."""

    # transformers splits and renames whatever has "_proj" in its name as it saves.
    prefixes: ClassVar = {"gate_up_proj": "gate_up_", "up_proj": "up_", "down_proj": "down_"}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def stack_of(name: str) -> tuple[Tensor, Tensor | None]:
            weight = Weight(Experts, self, name)
            return (
                weight.stored() if weight.is_quantized else float_stack(self, hidden_states, name)
            )

        return run_layer(stack_of, self, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return ", ".join([*(str(list(x.shape)) for x in self.weights()), self.scheme])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        rest[-1].extend(_refusals([prefix[:-1]], state))
        super()._load_from_state_dict(state, prefix, *rest)

    @staticmethod
    def is_one(module: Any) -> bool:
        stacks = (module._parameters.get(name) for name in Experts.prefixes)
        return are_experts(module) or any(x is not None and x.ndim == 3 for x in stacks)

    @staticmethod
    def scheme_for(requested: str) -> str:
        """An expert has too few rows to gain from an integer product."""
        return "w8" if requested == "a8w8" else requested

    @staticmethod
    def why_not(module: Any) -> str | None:
        if not are_experts(module):
            return "it has a forward of its own"
        return why_unknown(module) or why_not_permute(module)

    @staticmethod
    def is_stored_transposed(module: Any) -> bool:
        return bool(module.is_transposed)

    @staticmethod
    def products_in(module: Any, *arguments: Any) -> Iterator[tuple[str, int, Tensor]]:
        found = []

        def product(name: str, x: Tensor, offsets: Tensor) -> Tensor:
            stack = Weight(Experts, module, name).oriented(getattr(module, name))
            y = x.new_zeros(len(x), stack.shape[1])
            for expert, (begin, end) in enumerate(pairwise(offsets.tolist())):
                found.append((name, expert, x[begin:end]))
                if name != "down_proj":  # Nothing that we need comes after it.
                    y[begin:end] = torch.nn.functional.linear(x[begin:end], stack[expert])
            return y

        run_in_steps(product, module, *arguments)
        return iter(found)


def _refusals(paths: list[str], keys: Iterable[str]) -> list[str]:
    """PEFT finds no parameter to adapt in these, and would drop that part of an adapter."""
    adapted = [key for key in keys if ".lora_" in key]
    return [
        f"the adapter changes {path}, which can't be done to quantised experts. "
        'Quantise with exclude="experts".'
        for path in paths
        if any(key.startswith(f"{path}.") for key in adapted)
    ]


def register() -> None:
    KINDS.append(Experts)
    load = PreTrainedModel.load_adapter

    # transformers' own loader asks no module, and only warns of what it had no place for.
    @wraps(load)
    def loading_whole(model: Any, *arguments: Any, **keywords: Any) -> Any:
        before = set(getattr(model, "peft_config", ()))
        info = load(model, *arguments, **keywords)
        paths = [path for path, x in model.named_modules() if isinstance(x, Experts)]
        if paths and (refusals := _refusals(paths, info.unexpected_keys)):
            model.delete_adapter(sorted(set(model.peft_config) - before))
            raise RuntimeError(f"load_adapter: {refusals[0]}")
        return info

    PreTrainedModel.load_adapter = loading_whole
