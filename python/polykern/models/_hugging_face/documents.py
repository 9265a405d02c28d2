"""Keeps packed documents apart, where a batch says where they start."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.masking_utils import and_masks

from polykern._operator import Tensor
from polykern.models._hugging_face.attention import BY_NAME
from polykern.models._hugging_face.rule import Rule, functions_in, functions_of
from polykern.models._rewriting import Source, statements
from polykern.models._swapping import own_forward

# The keyword under which a model hands its documents to its layers.
KEYWORD = "polykern_documents"
_MASKS = r"^create_(sliding_window_|chunked_)?causal_mask$"
_RECURRENCES = r"causal_conv1d|delta_rule|delta_attention"
_ARGUMENTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_CACHES = ("cache", "past_key_values")


class Documents(NamedTuple):
    starts: Tensor  # [B,T] booleans. A row begins a document whatever its first one says.
    is_marked: bool = True  # By offsets or numbers, and not by positions alone.
    offsets: Tensor | None = None  # Into all rows, laid end to end.

    def offsets_for(self, length: int) -> Tensor:
        """A longer input has the cache's last steps in front, and a shorter one lacks its end."""
        extra = length - self.starts.shape[1]
        if extra == 0 and self.offsets is not None:
            return self.offsets
        starts = torch.nn.functional.pad(
            self.starts[:, 1:], (extra, 0) if extra > 0 else (0, extra)
        )
        marks = torch.nn.functional.pad(starts, (1, 0), value=True).flatten()
        marks = torch.nn.functional.pad(marks, (0, 1), value=True)
        if _is_capturing(marks):  # Their number can't be read, so the rest are empty.
            return marks.nonzero_static(size=len(marks), fill_value=len(marks) - 1)[:, 0]
        return marks.nonzero()[:, 0]


def documents_for(keywords: dict[str, Any], x: Tensor, length: int) -> Documents | None:
    """Those of a layer whose input x is `[B,...]`, with so many steps."""
    documents = keywords.get(KEYWORD)
    if (
        documents is None
        and length > 1
        and (starts := _marked(keywords, len(x), length, x.device)) is not None
    ):
        documents = Documents(starts)
    return documents if length > 1 else None


def _marked(keywords: dict[str, Any], rows: int, length: int, device: Any) -> Tensor | None:
    offsets: Any = keywords.get("cu_seq_lens_q")
    numbers: Any = keywords.get("seq_idx")
    offsets = keywords.get("cu_seqlens") if offsets is None else offsets
    if torch.is_tensor(offsets):
        places = torch.arange(rows * length, device=device)
        return torch.isin(places, offsets.to(device)).view(rows, length)
    if torch.is_tensor(numbers) and numbers.shape == (rows, length):
        return numbers.to(device) != numbers.to(device).roll(1, 1)
    return None


def _restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """Padding has any position, and does not begin a document."""
    falls = positions < positions.roll(1, 1)
    if real is None:
        return falls | (positions == 0)
    return real & (real.cumsum(1) > 1) & ((positions == 0) | falls & real.roll(1, 1))


def _positions(starts: Tensor, past: Any) -> Tensor:
    steps = torch.arange(starts.shape[1], device=starts.device)
    begins = (steps * starts).cummax(1).values
    return steps - begins + (begins == 0) * past


def _is_capturing(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling() and x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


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
    if not torch.is_tensor(tokens) or tokens.ndim < 2 or tokens.shape[1] < 2 or tokens.is_meta:
        return None, positions
    # Continuous batching has offsets too, and a cache that follows them.
    if "Paged" in type(cache).__name__ or "write_index" in keywords:
        return None, positions
    rows, length = tokens.shape[:2]
    if mask is not None and (not torch.is_tensor(mask) or mask.ndim != 2 or mask.shape[1] < length):
        return None, positions

    starts = _marked(keywords, rows, length, tokens.device) if mask is None or rows == 1 else None
    if not (is_marked := starts is not None):
        # Of four rows of positions, the first counts the tokens, and the others place images.
        own = (
            positions[0]
            if torch.is_tensor(positions) and positions.shape[:-2] == (4,)
            else positions
        )
        if not torch.is_tensor(own) or own.shape not in ((1, length), (rows, length)):
            return None, positions
        real = None if mask is None else mask[:, -length:].to(own.device).bool()
        if real is not None and mask.shape[1] > length and getattr(cache, "is_compileable", False):
            return None, positions
        starts = _restarts(own.expand(rows, -1), real).to(tokens.device)
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_capturing(starts)
    if not is_traced and not starts[:, 1:].any():
        return None, positions

    if positions is None:
        positions = _positions(starts, 0 if cache is None else cache.get_seq_length())
    documents = Documents(starts, is_marked)
    if _names_recurrences(module.__name__):
        documents = keywords[KEYWORD] = Documents(starts, is_marked, documents.offsets_for(length))
    return documents, positions


@torch.compiler.assume_constant_result
def _names_recurrences(module_name: str) -> bool:
    return any(re.search(_RECURRENCES, name) for name in vars(sys.modules[module_name]))


def _mask(
    module: ModuleType, name: str, documents: Documents | None, /, *arguments: Any, **keywords: Any
) -> Any:
    create = getattr(module, name)
    config = keywords.get("config")
    if documents is None or getattr(config, "_attn_implementation", None) not in (
        *BY_NAME,
        *BY_NAME.values(),
    ):
        return create(*arguments, **keywords)
    cache = keywords.get("cache", keywords.get("past_key_values"))
    if cache is None and keywords.get("attention_mask") is None:
        # Only then does transformers look for documents, and only in the positions.
        if documents.is_marked or keywords.get("position_ids") is None:
            keywords["position_ids"] = _positions(documents.starts, 0)
        return create(*arguments, **keywords)

    numbers, past = documents.starts.cumsum(1), 0 if cache is None else cache.get_seq_length()

    def is_shared(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        last = numbers.shape[1] - 1
        return (
            numbers[row, (query - past).clamp(0, last)] == numbers[row, (key - past).clamp(0, last)]
        )

    own = keywords.get("and_mask_function")
    keywords["and_mask_function"] = and_masks(own, is_shared) if own else is_shared
    return create(*arguments, **keywords)


def _concerns(layer: Any) -> bool:
    if (
        not isinstance(layer, PreTrainedModel)
        or layer.config.is_encoder_decoder
        or not functions_of(layer, _MASKS)
    ):
        return False
    parameters = inspect.signature(own_forward(type(layer))).parameters
    has_keywords = "kwargs" in parameters and any(name in parameters for name in _CACHES)
    return has_keywords and all(name in parameters for name in _ARGUMENTS)


def _why_not(model: Any, _: list[Any]) -> str | None:
    for layer in model.modules():
        has_scan = (
            hasattr(layer, "A_log")
            and functions_of(layer, "conv1d")
            and not functions_of(layer, "delta")
        )
        if has_scan or functions_of(layer, r".causal_conv1d"):
            return f"its {type(layer).__name__} would still mix them"
    return None


def _rewrite(source: Source) -> None:
    parameters = [x.arg for x in source.tree.args.args + source.tree.args.kwonlyargs]
    cache = next(name for name in _CACHES if name in parameters)
    find = source.use("find_documents", partial(_find, source.module))
    call = f"{find}({', '.join(_ARGUMENTS)}, {cache}, kwargs)"
    # Some models count from another number, and those keep their own positions.
    counts_from_zero = "position_ids = torch.arange(" in ast.unparse(source.tree)
    positions = "position_ids" if counts_from_zero else "_"
    source.tree.body[:0] = statements(f"{KEYWORD}, {positions} = {call}")
    for name in functions_in(source, _MASKS):
        source.redirect(name, partial(_mask, source.module, name), KEYWORD)


RULE = Rule("packed documents", _concerns, _why_not, _rewrite)
