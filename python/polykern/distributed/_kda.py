"""Context-parallel KDA.

A span is linear in the state S that it is handed: it hands on `M @ S + B`, and outputs
`reads @ S + out`. One call from a state of zeros gives B and out. Another, from the identity and
with no values, gives M and reads. So every rank starts at once, and they exchange only M and B.

The same two matrices carry the state's gradient back between the ranks, so each needs only one
backward call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

import polykern as pk
from polykern._arguments import check_scalars, wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks
from polykern.distributed._span import Span
from polykern.ops.kda import KDA_BACKWARD, KdaResult, flat, gate_number


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
    group: Any = None,
    **options: Any,
) -> KdaResult:
    """`polykern.kda` on sequences whose steps are shared out in rank order.

    `initial_state`, `cu_seqlens`, `valid` and the final state are those of the whole sequences, and
    are the same on every rank.
    """
    check_scalars("kda", output_final_state=output_final_state)
    ranks = Ranks("kda", group, q=q, k=k, v=v, g=g, beta=beta)
    if q.ndim != 4 and (q.ndim != 3 or cu_seqlens is None):
        raise wrong_shape("kda", "q", "[B,T,H,K], or [total,H,K] with cu_seqlens", q)
    span = Span("kda", ranks, q.shape[:-2], q.device, cu_seqlens, valid)
    if initial_state is not None:
        if initial_state.shape[:1] != (span.sequences,):
            raise wrong_shape("kda", "initial_state", f"[{span.sequences},HV,K,V]", initial_state)
        initial_state = span.without_taken(initial_state)
    parameters = [flat(options.pop(name, None)) for name in ("A_log", "dt_bias")]
    out, states = _Kda.apply(span, ranks, options, q, k, v, g, beta, *parameters, initial_state)
    return KdaResult(out, span.final_states(states) if output_final_state else None)


_TOKENS = ("q", "k", "v", "g", "beta")
_MOST_VALUES = 256
_INPUTS = (*_TOKENS, "A_log", "dt_bias", "initial_state")


def _run(span: Span, arguments: dict[str, Any], takes_over: bool) -> tuple[Tensor, ...]:
    """Returns out and B, and then `reads` and M for the sequences that this rank takes over."""
    q, v = arguments["q"], arguments["v"]
    run: Callable[..., tuple[Tensor, ...]] = partial(pk.kda, **arguments, output_final_state=True)
    if not takes_over:
        return *run(), None, None
    size, heads = q.shape[-1], v.shape[-2]
    identity = torch.eye(size, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    identity = identity.expand(len(span.taken), heads, size, size)
    if span.cu_seqlens is None and size + v.shape[-1] <= _MOST_VALUES:
        # All rows are taken over, so B starts from zeros. As further values, `reads` and M
        # share the work on keys and gates.
        both = run(v=pad(v, (size, 0)), initial_state=pad(identity, (0, v.shape[-1])))
        return *(x[..., size:] for x in both), *(x[..., :size] for x in both)
    tokens = {name: arguments[name][(None,) * (4 - q.ndim)] for name in _TOKENS}
    tokens["v"] = v.new_zeros(size).expand(*tokens["v"].shape[:-1], size)
    steps = {"cu_seqlens": None, "valid": span.taken_steps}
    return *run(), *run(**tokens, **steps, initial_state=identity)


class _Kda(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, span: Span, ranks: Ranks, options: dict[str, Any], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        options = options | {"cu_seqlens": span.cu_seqlens, "valid": span.valid}
        inputs = dict(zip(_INPUTS, tensors, strict=True))
        takes_over = bool(ranks.rank and span.sequences)
        out, states, reads, transition = _run(span, inputs | options, takes_over)
        heads, size = states.shape[1:3]
        if not takes_over:
            transition = states.new_zeros((len(span.taken), heads, size, size))
        summaries = ranks.gather(torch.cat([transition * span.passes, states[span.handed]], -1))

        start = inputs["initial_state"]
        start = None if start is None else start.to(states.dtype)
        if reads is not None:
            with torch.autocast(out.device.type, enabled=False):
                state = summaries[0, ..., size:]
                for summary in summaries[1 : ranks.rank]:
                    state = summary[..., :size] @ state + summary[..., size:]
                out = out + torch.einsum("bthk,bhkv->bthv", reads, state.to(out.dtype)).view(
                    out.shape
                )
                states = states.index_add(0, span.taken, transition @ state)
            start = torch.zeros_like(states) if start is None else start
            start = start.index_add(0, span.taken, state)

        ctx.span, ctx.ranks, ctx.options = span, ranks, options
        saved = inputs | {name: inputs[name].to(out.dtype) for name in ("q", "k", "v")}
        saved["initial_state"] = start
        later = summaries[ranks.rank + 1 :, ..., :size]
        ctx.save_for_backward(*saved.values(), reads, transition, later)
        return out, states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_states: Tensor) -> tuple[Tensor, ...]:
        *inputs, reads, transition, later = ctx.saved_tensors
        span, ranks = ctx.span, ctx.ranks
        with torch.autocast(grad_out.device.type, enabled=False):
            own = transition.mT @ grad_states[span.taken]
            if reads is not None:
                batch = grad_out if grad_out.ndim == 4 else grad_out[None]
                own += torch.einsum("bthk,bthv->bhkv", reads, batch)
            handed = torch.zeros_like(own)
            for linear, grad in zip(
                later.flip(0), ranks.gather(own)[ranks.rank + 1 :].flip(0), strict=True
            ):
                handed = linear.mT @ handed + grad
        grads = KDA_BACKWARD.call(
            **dict(zip(_INPUTS, inputs, strict=True)),
            **ctx.options | {"gate": gate_number("kda", ctx.options.get("gate", "log"))},
            grad_out=grad_out,
            grad_final_state=grad_states.index_add(0, span.handed, handed),
        )
        wanted = zip(grads, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(grad if needed else None for grad, needed in wanted)
