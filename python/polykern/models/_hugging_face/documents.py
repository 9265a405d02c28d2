"""Finds where a batch says that its packed documents start."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from polykern._operator import Tensor

# The keyword under which a model hands its documents to its layers.
KEYWORD = "polykern_documents"


class Documents(NamedTuple):
    starts: Tensor  # [B,T] booleans. A row begins a document whatever its first one says.
    is_marked: bool = True  # By offsets or numbers, and not by positions alone.
    offsets: Tensor | None = None  # Into all rows, laid end to end.
    begins: Tensor | None = None  # [B]: where in the cache each row's first document began.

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


def positions_of(starts: Tensor, past: Any) -> Tensor:
    steps = torch.arange(starts.shape[1], device=starts.device)
    begins = (steps * starts).cummax(1).values
    return steps - begins + (begins == 0) * past


def _is_capturing(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling() and x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_capturing(x)


def documents_in(
    tokens: Tensor, mask: Any, positions: Any, cache: Any, keywords: dict[str, Any]
) -> Documents | None:
    """Those of a model's call. Each row may turn out to hold only one."""
    rows, length = tokens.shape[:2]
    is_static = getattr(cache, "is_compileable", False)
    is_flat = torch.is_tensor(mask) and mask.ndim == 2
    if is_flat and mask.shape[1] < length:
        return None
    if (not is_flat or rows == 1) and (
        starts := _marked(keywords, rows, length, tokens.device)
    ) is not None:
        return Documents(starts)

    # Of four rows of positions, the first counts the tokens, and the others place images.
    if torch.is_tensor(positions) and positions.shape[:-2] == (4,):
        positions = positions[0]
    if not torch.is_tensor(positions) or positions.shape not in ((1, length), (rows, length)):
        return None
    if mask is None:
        real = None
    elif not torch.is_tensor(mask) or (is_static and mask.shape[-1] > length):
        return None
    elif is_flat:
        real = mask[:, -length:].to(positions.device).bool()
    elif mask.ndim == 4 and mask.shape[3] >= mask.shape[2] == length:
        own = mask[:, 0, :, -length:].diagonal(0, 1, 2).to(positions.device)
        real = own > -1e4 if own.is_floating_point() else own.bool()
    else:
        return None
    return Documents(_restarts(positions.expand(rows, -1), real).to(tokens.device), False)
