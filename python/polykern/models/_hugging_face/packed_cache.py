"""Lets a cache that holds packed documents be continued from each row's last one alone."""

from __future__ import annotations

from typing import Any

import torch

from polykern._operator import Tensor

# The cache's attribute: `[B,T]` booleans that mark where its documents begin.
_STARTS = "polykern_document_starts"


def record(cache: Any, starts: Tensor) -> None:
    """Takes the starts among the tokens that have just joined the cache."""
    if (past := int(cache.get_seq_length()) - starts.shape[1]) < 0:
        return  # The model was told not to use it.
    known = getattr(cache, _STARTS, None)
    before = starts[:, :0] if known is None else known[:, :past].expand(len(starts), -1)
    before = torch.nn.functional.pad(before, (0, past + 1 - before.shape[1]))
    setattr(cache, _STARTS, torch.cat([before, starts[:, 1:]], 1))


def resume(cache: Any, rows: int) -> Tensor | None:
    """Returns where each row's last document begins, if the cache holds several."""
    if (starts := getattr(cache, _STARTS, None)) is None:
        return None
    past, steps = cache.get_seq_length(), torch.arange(starts.shape[1], device=starts.device)
    starts = starts & (steps < past)  # It may have been cropped, or reset.
    if not torch.compiler.is_compiling() and not starts.any():
        delattr(cache, _STARTS)
        return None
    if len(starts) not in (1, rows):
        raise ValueError(
            f"polykern: past_key_values was filled with {len(starts)} rows of packed documents, "
            f"and can't be continued with {rows}"
        )
    begins = (steps * starts).amax(1).expand(rows)
    _clear_convolutions(cache, past - begins)
    return begins


def _clear_convolutions(cache: Any, lengths: Tensor) -> None:
    """After a short document, their states still hold steps of the one before."""
    for layer in getattr(cache, "layers", ()):
        for state in getattr(layer, "conv_states", {}).values():
            if state is not None:
                ages = torch.arange(state.shape[-1], 0, -1, device=state.device)
                state.movedim(0, -2).masked_fill_(ages > lengths.to(state.device)[:, None], 0)
