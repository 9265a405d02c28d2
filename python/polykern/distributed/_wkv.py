"""Context-parallel wkv.

Every rank first finds only the state that its span leaves when it starts empty. They exchange
those, and each merges the earlier ones into the state that it runs its span from. The backward pass
mirrors that, with the state's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from polykern._arguments import wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks
from polykern.distributed._span import Span
from polykern.ops.wkv import WKV, WKV_BACKWARD, WKV_GRAD_STATE, WKV_STATE, WkvResult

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
    y, state = _Wkv.apply(span, ranks, time_decay, time_first, k, v, span.without_taken(state))
    return WkvResult(y, span.final_states(state))


def _arguments(span: Span, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    steps = {"cu_seqlens": span.cu_seqlens, "valid": span.valid}
    return steps | dict(zip(("time_decay", "time_first", "k", "v"), tensors, strict=True))


class _Wkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, span: Span, ranks: Ranks, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        time_decay, time_first, k, v, state = tensors
        arguments = _arguments(span, tensors[:-1])
        (states,) = WKV_STATE.call(**arguments, state=state)
        log_decay = -time_decay.double().clamp(max=_MOST_DECAY).exp() * span.taken_steps.diff()
        log_decay = torch.where(span.passes, log_decay, -torch.inf)
        summaries = ranks.gather(torch.cat([states[span.handed].double(), log_decay[:, None]], 1))
        taken = reduce(_merged, summaries[: ranks.rank], torch.zeros_like(summaries[0, :, :3]))
        state = state.to(states.dtype).index_add(0, span.taken, taken.to(states.dtype))
        y, states, checkpoints = WKV.call(**arguments, state=state)

        ctx.span, ctx.ranks, ctx.ends = span, ranks, (taken, states[span.handed].double())
        inputs = time_decay, time_first, k.to(y.dtype), v.to(y.dtype)
        ctx.save_for_backward(*inputs, state, checkpoints, summaries)
        return y, states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor, grad_states: Tensor) -> tuple[Tensor, ...]:
        *inputs, state, checkpoints, summaries = ctx.saved_tensors
        span, rank = ctx.span, ctx.ranks.rank
        arguments = _arguments(span, inputs)
        arguments |= {"state": state, "checkpoints": checkpoints, "grad_y": grad_y}
        own = WKV_GRAD_STATE.call(**arguments, grad_final_state=grad_states)[-1]
        later = ctx.ranks.gather(own[span.taken].double())[rank + 1 :]
        if len(later):
            taken, handed = ctx.ends
            grad = _handed_gradient(taken, handed, summaries[rank:-1], later)
            grad_states = grad_states.index_add(0, span.handed, grad.to(grad_states.dtype))
        return None, None, *WKV_BACKWARD.call(**arguments, grad_final_state=grad_states)


def _handed_gradient(taken: Tensor, handed: Tensor, summaries: Tensor, grads: Tensor) -> Tensor:
    """From what each later rank's own results give for the state that it took."""
    # The next rank merged its own copy of `handed`, whose p may be another.
    shift = torch.where(handed[:, 1] == 0, 0, _merged(taken, summaries[0])[:, 2] - handed[:, 2])
    with torch.enable_grad():
        handed = handed.detach().requires_grad_()
        parts = handed[:, :2] * (-shift).exp()[:, None], handed[:, 2:] + shift[:, None]
        states = list(accumulate(summaries[1:], _merged, initial=torch.cat(parts, 1)))
        return torch.autograd.grad(states, handed, list(grads))[0]


def _merged(state: Tensor, summary: Tensor) -> Tensor:
    """The state after a span, from the one before it. Each holds exp(p) times (a, b)."""
    past = torch.where(state[:, 1] == 0, -torch.inf, state[:, 2] + summary[:, 3])
    own = torch.where(summary[:, 1] == 0, -torch.inf, summary[:, 2])
    top = torch.maximum(past, own).clamp(min=_EMPTY_EXPONENT)
    sums = state[:, :2] * (past - top).exp()[:, None] + summary[:, :2] * (own - top).exp()[:, None]
    return torch.cat([sums, top[:, None]], 1)
