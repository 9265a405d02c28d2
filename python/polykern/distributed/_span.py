"""Where a rank's steps lie among the whole sequences of a recurrence."""

from __future__ import annotations

import torch

from polykern._arguments import sequence_count, wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks


class Span:
    """Each rank takes over some sequences from the one before, and hands some on to the next.

    In a batch those are all the rows. When packed, each is the sequence that holds the step just
    after the boundary.

    Attributes:
        cu_seqlens, valid: The call's own, in this rank's steps.
        taken, handed: Indices of sequences.
        taken_steps: `[len(taken),2]`, the first step and the end that they have here.
        passes: Whether those that it takes are also those that it hands on.
    """

    def __init__(
        self,
        function: str,
        ranks: Ranks,
        tokens: tuple[int, ...],
        device: torch.device,
        cu_seqlens: Tensor | None,
        valid: Tensor | None,
    ) -> None:
        self._ranks, length = ranks, tokens[-1]
        self.sequences = sequence_count(function, tokens[0], cu_seqlens)
        if valid is not None and tuple(valid.shape) != (tokens[0], 2):
            raise wrong_shape(function, "valid", f"[B,2] = {[tokens[0], 2]}", valid)
        start = ranks.gather_numbers(length, device=device)[: ranks.rank].sum()
        self.cu_seqlens: Tensor
        self.valid: Tensor
        self.cu_seqlens, self.valid = (
            None if x is None else (x - start).clamp(0, length) for x in (cu_seqlens, valid)
        )
        numbers = torch.arange(self.sequences, device=device)
        if cu_seqlens is None or not self.sequences:
            self.taken = self.handed = numbers
            whole = torch.arange(2, device=device).expand(self.sequences, 2) * length
            self.taken_steps = whole if self.valid is None else self.valid
        else:
            self.taken, self.handed = (
                (cu_seqlens[1:-1] <= step).sum(0, keepdim=True) for step in (start, start + length)
            )
            self.taken_steps = self.cu_seqlens[self.taken[:, None] + torch.arange(2, device=device)]
        self.passes = (self.taken == self.handed).all()

        self._ends_here = torch.ones_like(numbers, dtype=torch.bool)
        if ranks.rank > 0:
            self._ends_here &= numbers >= self.taken
        if ranks.rank < ranks.size - 1:
            self._ends_here &= numbers < self.handed

    def without_taken(self, states: Tensor) -> Tensor:
        """The initial states, with zeros for those that an earlier rank has begun."""
        return states.index_fill(0, self.taken, 0) if self._ranks.rank else states

    def final_states(self, states: Tensor) -> Tensor:
        """Each sequence's state from the rank where it ends."""
        ends_here = self._ends_here.view(-1, *[1] * (states.ndim - 1))
        return self._ranks.sum(torch.where(ends_here, states, 0))
