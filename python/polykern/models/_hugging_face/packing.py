"""Keeps packed documents apart, by a decoder's masks and by telling its recurrences of them."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.masking_utils import and_masks

from polykern._operator import Tensor
from polykern.models._hugging_face import packed_cache
from polykern.models._hugging_face.attention import BY_NAME
from polykern.models._hugging_face.documents import (
    KEYWORD,
    Documents,
    documents_in,
    is_traced,
    positions_of,
)
from polykern.models._hugging_face.rule import Rule, functions_in, functions_of
from polykern.models._rewriting import Source, expression, has_source, statements
from polykern.models._swapping import names_in_forward, own_forward

# It takes no mask function, so its own calls are redirected.
_VISION_MASKS = "create_masks_for_vision_model"
_MASKS = rf"^(create_(sliding_window_)?causal_mask|create_masks_for_generate|{_VISION_MASKS})$"
_HARMLESS_MASKS = r"^create_(bidirectional|recurrent)_"
_ONLY_IF_PADDED = r"if attention_mask is not None:\n +\w+ = create_causal_mask\(.*\)"
_RECURRENCES = r"causal_conv1d|delta_rule|delta_attention"
_ARGUMENTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_CACHES = ("cache", "past_key_values")


def _find(
    module: ModuleType,
    input_ids: Any,
    embeddings: Any,
    mask: Any,
    positions: Any,
    cache: Any,
    keywords: dict[str, Any],
) -> tuple[Documents | None, Tensor | None]:
    """Also returns the positions, which restart with each document unless they were given."""
    tokens = embeddings if input_ids is None else input_ids
    if not torch.is_tensor(tokens) or tokens.ndim < 2 or tokens.is_meta:
        return None, positions
    # Continuous batching has offsets too, and a cache that follows them.
    if "Paged" in type(cache).__name__ or "write_index" in keywords:
        return None, positions
    rows, length = tokens.shape[:2]
    documents = documents_in(tokens, mask, positions, cache, keywords) if length > 1 else None
    if documents and not is_traced(documents.starts) and not documents.starts[:, 1:].any():
        documents = None
    if documents and _names_recurrences(module.__name__):
        keywords[KEYWORD] = documents._replace(offsets=documents.offsets_for(length))
    if (begins := packed_cache.resume(cache, rows)) is not None:
        none = Documents(begins.new_zeros(rows, length, dtype=torch.bool))
        documents = (documents or none)._replace(begins=begins)
    if documents and positions is None:
        past = 0 if cache is None else cache.get_seq_length()
        positions = positions_of(
            documents.starts, past if begins is None else past - begins[:, None]
        )
    return documents, positions


def _record(name: str, documents: Documents | None, output: Any, cache: Any) -> Any:
    # A graph can't tell whether there are documents, and most caches hold none.
    if documents and not is_traced(documents.starts):
        cache = getattr(output, name, None) if cache is None else cache
        if cache is not None:
            packed_cache.record(cache, documents.starts)
    return output


@torch.compiler.assume_constant_result
def _names_recurrences(module_name: str) -> bool:
    return any(re.search(_RECURRENCES, name) for name in vars(sys.modules[module_name]))


def _mask(
    module: ModuleType, name: str, documents: Documents | None, /, *arguments: Any, **keywords: Any
) -> Any:
    create = getattr(module, name)
    if documents is None:
        return create(*arguments, **keywords)
    if arguments:
        keywords |= dict(zip(inspect.signature(create).parameters, arguments, strict=False))
    config = keywords["config"].get_text_config()
    if config._attn_implementation not in (*BY_NAME, *BY_NAME.values()):
        return create(**keywords)
    cache = keywords.get("cache", keywords.get("past_key_values"))
    is_causal = getattr(config, "is_causal", True)
    if cache is None and keywords.get("attention_mask") is None and is_causal:
        # Only then does transformers look for documents, and only in the positions.
        if documents.is_marked or keywords.get("position_ids") is None:
            keywords["position_ids"] = positions_of(documents.starts, 0)
        return create(**keywords)

    numbers, past = documents.starts.cumsum(1), 0 if cache is None else cache.get_seq_length()

    def is_shared(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ours, its = (numbers[row, (x - past).clamp(0, numbers.shape[1] - 1)] for x in (query, key))
        if documents.begins is None:
            return ours == its
        return (ours == its) & (key >= documents.begins[row])

    own = keywords.get("and_mask_function")
    keywords["and_mask_function"] = and_masks(own, is_shared) if own else is_shared
    return create(**keywords)


def _concerns(layer: Any) -> bool:
    if (
        not isinstance(layer, PreTrainedModel)
        or layer.config.is_encoder_decoder
        or not functions_of(layer, _MASKS)
    ):
        return False
    parameters = inspect.signature(own_forward(type(layer))).parameters
    has_keywords = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    has_cache = any(name in parameters for name in _CACHES)
    return has_keywords and has_cache and all(name in parameters for name in _ARGUMENTS)


def _why_not(model: Any, parents: list[Any]) -> str | None:
    config = model.config.get_text_config()
    if any(getattr(getattr(x, "config", None), "is_encoder_decoder", False) for x in parents):
        return "it reads an encoder"
    is_encoder = "is_decoder" in names_in_forward(type(model)) and not config.is_decoder
    if is_encoder or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    for name in functions_of(model, r"^create_\w*mask"):
        if not re.search(f"{_MASKS}|{_HARMLESS_MASKS}", name):
            return f"its {name} would still mix them"
    layers = list(getattr(model, "language_model", model).modules())
    if mixer := next((x for x in layers if _mixes(x)), None):
        return f"its {type(mixer).__name__} would still mix them"
    kinds = " ".join(map(str, getattr(config, "layer_types", None) or ()))
    is_served = any(functions_of(x, _RECURRENCES) for x in layers)
    if "compress" in kinds or ("linear_attention" in kinds and not is_served):
        return "its compressed or linear attention would still mix them"
    return None


def _mixes(layer: Any) -> bool:
    """Whether it carries tokens forward by a way that does not learn of documents."""
    convolves = functions_of(layer, "conv1d")
    if hasattr(layer, "A_log") and convolves and not functions_of(layer, "delta"):
        return True
    if functions_of(layer, r".causal_conv1d"):
        return True
    for name, child in layer.named_children():
        if isinstance(child, torch.nn.Conv1d) and child.kernel_size[0] > 1 and not convolves:
            return True
        if functions_of(child, _RECURRENCES) and has_source(forward := own_forward(type(layer))):
            calls = [x for x in Source(forward).calls() if ast.unparse(x.func) == f"self.{name}"]
            if not all(any(x.arg is None for x in call.keywords) for call in calls):
                return True
    return False


def _rewrite(source: Source) -> None:
    parameters = [x.arg for x in source.tree.args.args + source.tree.args.kwonlyargs]
    cache = next(name for name in _CACHES if name in parameters)
    find = source.use("find_documents", partial(_find, source.module))
    assert source.tree.args.kwarg
    call = f"{find}({', '.join(_ARGUMENTS)}, {cache}, {source.tree.args.kwarg.arg})"
    # Some models count from another number, and those keep their own positions.
    counts_from_zero = "position_ids = torch.arange(" in ast.unparse(source.tree)
    positions = "position_ids" if counts_from_zero else "_"
    source.tree.body[:0] = statements(f"{KEYWORD}, {positions} = {call}")
    record = source.use("record_documents", partial(_record, cache))
    for node in source.tree.body:
        if isinstance(node, ast.If) and re.fullmatch(_ONLY_IF_PADDED, ast.unparse(node)):
            node.test = expression(f"attention_mask is not None or {KEYWORD} is not None")
        if isinstance(node, ast.Return) and node.value:
            node.value = expression(f"{record}({KEYWORD}, {ast.unparse(node.value)}, {cache})")
    _redirect_masks(source)


def _redirect_masks(source: Source) -> None:
    for name in functions_in(source, _MASKS):
        helper = partial(_mask, source.module, name)
        if name == _VISION_MASKS:
            inner = Source(getattr(source.module, name))
            inner.tree.args.args.insert(0, ast.arg(KEYWORD))
            _redirect_masks(inner)
            helper = inner.function()
        source.redirect(name, helper, KEYWORD)


RULE = Rule("packed documents", _concerns, _why_not, _rewrite)
