"""`attn_implementation="polykern"` and `experts_implementation="polykern"`.

Our name stands for the model's default, "sdpa" or "eager", and gets that one's masks. A model that
would take another branch under our name, or that would never call us, is refused.
"""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from polykern._operator import Tensor
from polykern.models._hugging_face import attention, experts
from polykern.models._hugging_face.attention import BY_NAME
from polykern.models._hugging_face.meaning import Meaning, eager_functions, meaning_of


def register() -> None:
    for default, mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
        AttentionInterface.register(BY_NAME[default], partial(_attend, default))
        AttentionMaskInterface.register(BY_NAME[default], mask)
    ExpertsInterface.register(experts.NAME, experts.run_experts)

    # transformers accepts any registered name for any model, and has no other way to refuse one.
    choose_attention = PreTrainedModel.get_correct_attn_implementation
    choose_experts = PreTrainedModel.get_correct_experts_implementation

    @wraps(choose_attention)
    def checking_attention(model: Any, *arguments: Any, **keywords: Any) -> str:
        name: str = choose_attention(model, *arguments, **keywords)
        return _admit(model, name) if name in BY_NAME.values() else name

    @wraps(choose_experts)
    def marking_experts(model: Any, *arguments: Any, **keywords: Any) -> str:
        name: str = choose_experts(model, *arguments, **keywords)
        if name == experts.NAME:
            experts.import_on_unpickling(model)
        return name

    PreTrainedModel.get_correct_attn_implementation = checking_attention
    PreTrainedModel.get_correct_experts_implementation = marking_experts


def _admit(model: Any, name: str) -> str:
    default = "sdpa" if model._supports_sdpa and name == BY_NAME["sdpa"] else "eager"
    for cls in type(model).__mro__:
        is_its_own = issubclass(cls, PreTrainedModel) and cls is not PreTrainedModel
        if is_its_own and (reason := _why_refused(cls.__module__, default)):
            raise ValueError(_refusal(model, reason))
    experts.import_on_unpickling(model)
    return BY_NAME[default]


def _refusal(module: Any, reason: str) -> str:
    return (
        f'attn_implementation="polykern" can\'t serve {type(module).__name__}: {reason}. Load the '
        "model without it, and call polykern.models.accelerate, which swaps the layers that it can."
    )


@cache
def _why_refused(module_name: str, default: str) -> str | None:
    module, source = sys.modules[module_name], ""
    has_layers = any(
        "Attention" in name and isinstance(x, type) and issubclass(x, torch.nn.Module)
        for name, x in vars(module).items()
        if getattr(x, "__module__", None) == module_name
    )
    if has_layers and not hasattr(module, attention.INTERFACE):
        return "its layers have attention code of their own"
    imported = [x for x in vars(module).values() if inspect.isfunction(x)]
    parts: list[Any] = [module, *(x for x in imported if x.__module__ != module_name)]
    for part in parts:
        with suppress(OSError, TypeError):  # A notebook's classes have no file.
            source += inspect.getsource(part)
    compared = rf"attn_implementation\s*(==|!=|in|not in)\s*[^\n]*[\"']{default}[\"']"
    if re.search(rf"{compared}|CLASSES\[[\w.]*attn_implementation\]", source):
        return f'it takes other steps when its attention is not named "{default}"'
    return None


@torch.compiler.assume_constant_result
def _meaning(cls: Any, default: str) -> Meaning | None:
    eager = [meaning_of(function) for function in eager_functions(cls)]
    if default == "eager":
        return eager[0] if len(eager) == 1 else None
    if (sdpa := meaning_of(sdpa_attention_forward)) is None:
        return None
    # What sdpa would drop, we apply or refuse.
    unknown = {name for x in (sdpa, *eager) if x for name in x.unknown_keywords}
    return Meaning(True, True, False, sdpa.has_bias, (*unknown - {"softcap", "output_attentions"},))


def _attend(
    default: str,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if (meaning := _meaning(type(layer), default)) is None:
        raise NotImplementedError(_refusal(layer, "its attention function is not one that we know"))
    call = (meaning, layer, query, key, value, attention_mask, keywords)
    if reason := attention.why_not_call(*call):
        raise NotImplementedError(_refusal(layer, reason))
    # A model hands the offsets of its text to its towers for images and sound too.
    config, packing = getattr(layer, "config", None), None
    if keywords.get("cu_seq_lens_q") is not None and hasattr(config, "vocab_size"):
        if config.is_encoder_decoder:  # type: ignore[union-attr]
            raise NotImplementedError(_refusal(layer, "it is given one cu_seq_lens for two texts"))
        packing = {f"cu_seqlens_{x}": keywords[f"cu_seq_lens_{x}"] for x in "qk"}
    return attention.attend(*call, packing, keywords.get("s_aux")), None
