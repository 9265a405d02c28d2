"""Context-parallel wkv.

Every rank first runs its span from an empty state. They exchange the states that this leaves, each
merges those before it into the state that it is handed, and runs its span again from there.
"""

from __future__ import annotations

from typing import Any

import torch

import polykern as pk
from polykern._arguments import wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks
from polykern.distributed._span import Span
from polykern.ops.wkv import WkvResult

_EMPTY_EXPONENT = -1e38
# Any stronger decay forgets as much, and would overflow float64.
_MOST_DECAY = 200


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
    group: Any = None,
) -> WkvResult:
    """`polykern.wkv` on sequences whose steps are shared out in rank order.

    `state`, `cu_seqlens`, `valid` and the returned state are those of the whole sequences, and are
    the same on every rank.
    """
    ranks = Ranks("wkv", group, k=k, v=v)
    if k.ndim != 3 and (k.ndim != 2 or cu_seqlens is None):
        raise wrong_shape("wkv", "k", "[B,T,C], or [total,C] with cu_seqlens", k)
    span = Span("wkv", ranks, k.shape[:-1], k.device, cu_seqlens, valid)
    if state is None:
        dtype = torch.promote_types(k.dtype, torch.float32)
        state = k.new_zeros((span.sequences, 3, k.shape[-1]), dtype=dtype)
        state[:, 2] = _EMPTY_EXPONENT
    elif state.shape[:1] != (span.sequences,):
        raise wrong_shape("wkv", "state", f"[{span.sequences},3,C]", state)
    state = span.without_taken(state)

    def run(start: Tensor) -> WkvResult:
        steps = {"cu_seqlens": span.cu_seqlens, "valid": span.valid}
        return pk.wkv(time_decay, time_first, k, v, start, **steps)

    handed = run(state).state[span.handed].double()
    log_decay = -time_decay.double().clamp(max=_MOST_DECAY).exp() * span.taken_steps.diff()
    log_decay = torch.where(span.passes, log_decay, -torch.inf)
    earlier = ranks.gather(torch.cat([handed, log_decay[:, None]], 1))[: ranks.rank]
    # Zeros, which keep the first rank in the backward exchange.
    taken = earlier[:0, :, :3].sum(0)
    for summary in earlier:
        taken = _merged(taken, summary)
    y, state = run(state.index_add(0, span.taken, taken.to(state.dtype)))
    return WkvResult(y, span.final_states(state))


def _merged(state: Tensor, summary: Tensor) -> Tensor:
    """The state after a span, from the one before it. Each holds exp(p) times (a, b)."""
    past = torch.where(state[:, 1] == 0, -torch.inf, state[:, 2] + summary[:, 3])
    own = torch.where(summary[:, 1] == 0, -torch.inf, summary[:, 2])
    top = torch.maximum(past, own).clamp(min=_EMPTY_EXPONENT)
    sums = state[:, :2] * (past - top).exp()[:, None] + summary[:, :2] * (own - top).exp()[:, None]
    return torch.cat([sums, top[:, None]], 1)
