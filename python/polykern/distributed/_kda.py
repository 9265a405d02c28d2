"""Context-parallel KDA.

A span is linear in the state S that it is handed: it hands on `M @ S + B`, and outputs
`reads @ S + out`. One call from a state of zeros gives B and out. Another, from the identity and
with no values, gives M and reads. So every rank starts at once, and they exchange only M and B.
"""

from __future__ import annotations

from typing import Any

import torch

import polykern as pk
from polykern._arguments import check_scalars, wrong_shape
from polykern._operator import Tensor
from polykern.distributed._ranks import Ranks
from polykern.distributed._span import Span
from polykern.ops.kda import KdaResult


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
    options["output_final_state"] = True
    steps = {"cu_seqlens": span.cu_seqlens, "valid": span.valid}
    states: Tensor
    out, states = pk.kda(q, k, v, g, beta, initial_state=initial_state, **steps, **options)
    if not span.sequences:
        return KdaResult(out, states if output_final_state else None)

    q, k, v, g, beta = (x[None] if out.ndim == 3 else x for x in (q, k, v, g, beta))
    heads, size = states.shape[1:3]
    identity = torch.eye(size, dtype=states.dtype, device=q.device).expand(len(q), heads, -1, -1)
    nothing = v.new_zeros((*v.shape[:-1], size))
    reads, transition = pk.kda(
        q, k, nothing, g, beta, initial_state=identity, valid=span.taken_steps, **options
    )

    with torch.autocast(q.device.type, enabled=False):
        summary = torch.cat([transition * span.passes, states[span.handed]], -1)
        earlier = ranks.gather(summary)[: ranks.rank]
        # Zeros, which keep the first rank in the backward exchange.
        state = earlier[:0, ..., size:].sum(0)
        for summary in earlier:
            state = summary[..., :size] @ state + summary[..., size:]
        out = out + torch.einsum("bthk,bhkv->bthv", reads, state.to(out.dtype)).reshape(out.shape)
        if not output_final_state:
            return KdaResult(out, None)
        return KdaResult(
            out, span.final_states(states.index_add(0, span.taken, transition @ state))
        )
