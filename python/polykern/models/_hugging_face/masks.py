"""Finds the few numbers that stand for an attention mask, so that the kernel need not read it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from polykern._operator import Array, Tensor

# With so few queries, reading the mask costs the kernel less than a wait in each layer costs the
# host. With so few keys in the batch too, it costs less than one wait for all the layers.
_FEW_QUERIES, _FEW_KEYS = 16, 16384
# No more of a mask than this is copied or compared at a time.
_BLOCK = 1 << 26


class Pattern(NamedTuple):
    """What stands in for a mask: `options` of `pk.attention`, on only the first `keys` keys."""

    keys: int
    options: dict[str, Any]
    # `[B,Sq]`: queries whose every key has the same huge, finite penalty, and so the same weight.
    averaging: Tensor | None = None
    has_blind_queries: bool = False


class _Finding(NamedTuple):
    pattern: Pattern | None
    shape: tuple[int, ...]
    witness: (
        Any  # The mask's version, or a copy of a small one where inference mode keeps no count.
    )
    layers: set[int]


_findings = WeakIdKeyDictionary()


def pattern_of(mask: Tensor, rows: int, queries: int, keys: int, layer: Any) -> Pattern | None:
    """Finding one waits for the device, once for all the layers of a forward pass."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(mask) is not torch.Tensor:
        return None
    if mask.is_meta or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    shape = (rows, 1, queries, keys)
    if mask.requires_grad and torch.is_grad_enabled():
        return None
    if 0 in shape or mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[3] != keys:
        return None
    if queries <= _FEW_QUERIES and (
        mask.is_inference() or (mask.is_cuda and rows * keys <= _FEW_KEYS)
    ):
        return None

    # A layer that comes again starts a new pass, before which anything may have written the mask.
    found = _findings.get(mask)
    if not found or id(layer) in found.layers or found.shape != shape or _has_changed(mask, found):
        is_small = mask.numel() <= _BLOCK
        witness = (mask.clone() if is_small else None) if mask.is_inference() else mask._version
        found = _findings[mask] = _Finding(_find(mask[:, 0], rows, queries), shape, witness, set())
    found.layers.add(id(layer))
    pattern: Pattern | None = found.pattern
    return pattern


def _has_changed(mask: Tensor, found: _Finding) -> bool:
    if mask.is_inference():
        return found.pattern is not None and (
            found.witness is None or not torch.equal(mask, found.witness)
        )
    return bool(mask._version != found.witness)


@torch.no_grad()
def _find(mask: Tensor, rows: int, queries: int) -> Pattern | None:
    """The device sums each query's keys up as one run, and the host does the rest."""
    mask, keys = mask[:, :1] if mask.stride(1) == 0 else mask, mask.shape[2]
    least = None if mask.dtype == torch.bool else mask.amin()
    blocks = mask.split(max(_BLOCK // (len(mask) * keys), 1), 1)
    firsts, ends, exacts = zip(*(_runs(block, least) for block in blocks), strict=True)
    exact = torch.stack(exacts).all()
    is_finite = torch.zeros_like(exact) if least is None else least.isfinite()
    parts = [torch.cat(firsts, 1), torch.cat(ends, 1), exact, is_finite]
    summary = torch.cat([x.flatten() for x in parts]).cpu().numpy()
    runs, (exact, is_finite) = summary[:-2].reshape(2, *mask.shape[:2]), summary[-2:]
    first, end = (np.broadcast_to(x, (rows, queries)) for x in runs)
    if not exact or not (pattern := _band(first, end, keys) or _packed(first, end, keys)):
        return None

    options = {
        name: torch.tensor(x, device=mask.device) if isinstance(x, np.ndarray) else x
        for name, x in pattern.options.items()
    }
    is_blind = not end.all()
    averaging = torch.tensor(end == 0, device=mask.device) if is_finite and is_blind else None
    return Pattern(pattern.keys, options, averaging, is_blind)


def _runs(mask: Tensor, least: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's first key and the end of its keys, and whether those say all."""
    seen, keys = mask if least is None else mask == 0, mask.shape[2]
    first = seen.view(torch.uint8).argmax(2, keepdim=True)
    end = (keys - seen.flip(2).view(torch.uint8).argmax(2, keepdim=True)) * seen.any(2, True)
    j = torch.arange(keys, device=mask.device)
    exact = (seen == (j >= first) & (j < end)).all()
    if least is not None:
        hides = least < (-6e4 if mask.dtype == torch.float16 else -1e30)
        exact = exact & (seen | hides & (mask == least)).all()
    return first, end, exact


def _band(first: Array, end: Array, keys: int) -> Pattern | None:
    """Each row has one run of real keys, of which query i sees those from i + left to i + right."""
    live, queries = end > 0, first.shape[1]
    if not live.any():
        return None
    i, high = np.arange(queries), end.max(1, keepdims=True)
    low = np.where(live, first, high).min(1, keepdims=True)
    padding = {"valid": np.hstack([low, high])} if low.any() or (high < keys).any() else {}

    def fits(left: int, right: int) -> bool:
        start, stop = np.maximum(low, i + left), np.minimum(high, i + right + 1)
        return bool(np.where(live, (start == first) & (stop == end), stop <= start).all())

    if fits(-queries, keys):
        return Pattern(keys, padding)
    left, right = int((first - i)[live].min()), int((end - i)[live].max()) - 1
    if not fits(left, right):
        return None
    used = min(right + queries, keys)
    diagonal, is_open = used - queries, fits(-queries, right)
    if left > diagonal and not is_open:
        return None
    window = (None if is_open else diagonal - left, right - diagonal)
    if right > diagonal:
        return Pattern(used, padding | {"window": window})
    return Pattern(used, padding | {"causal": True, "window": None if is_open else window})


def _packed(first: Array, end: Array, keys: int) -> Pattern | None:
    """Causal sequences, each starting where a token does not see the one before."""
    i = np.arange(keys)
    if first.shape[1] != keys or (end != i + 1).any():
        return None
    start, reach = np.maximum.accumulate(np.where(first == i, i, 0), 1), int((i - first).max())
    if (first != np.maximum(start, i - reach)).any():
        return None
    offsets = np.append(np.flatnonzero(first == i), first.size)
    window = None if (first == start).all() else (reach, 0)
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return Pattern(keys, packing | {"causal": True, "window": window})
