"""Kimi Delta Attention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor

GATES = ("log", "softplus", "sigmoid")

# Each is told of every `kda` call. A plain list, for torch.compile.
observers: list[Callable[[Call], None]] = []


class KdaResult(NamedTuple):
    out: Tensor
    final_state: Tensor | None


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
    l2norm: bool = False,
    gate: str = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_sigmoid: bool = False,
) -> KdaResult:
    """The gated delta rule with a decay for each channel. For each head, each step does

        S = exp(g)[:, None] * S;  S += beta * outer(k, v - k @ S);  out = scale * q @ S

    Args:
        q: `[B,T,H,K]`, or `[total,H,K]` or `[1,total,H,K]` with `cu_seqlens`. K is at most 256.
        k: Like `q`.
        v: `[B,T,HV,V]`, where H divides HV. V is at most 256.
        g: `[B,T,HV,K]`, or `[B,T,HV]` for one gate a head.
        beta: `[B,T,HV]`.
        scale: `K ** -0.5` by default.
        initial_state: `[N,HV,K,V]`, or None for zeros.
        output_final_state: Return the state after each sequence's last step.
        cu_seqlens: `[N+1]` offsets of packed sequences.
        valid: `[B,2]`, the first step and the end of each padded row.
        l2norm: Divide q and k by `sqrt(sum(x ** 2) + 1e-6)` first.
        gate: With "log", g is the log decay, from -inf to 0. With z = g + dt_bias and
            A = exp(A_log), "softplus" makes that `-A * softplus(z)`, and "sigmoid" makes it
            `lower_bound * sigmoid(A * z)`.
        A_log: HV elements, or None for zeros.
        dt_bias: HV * K elements, or HV for one gate a head, or None for zeros.
        lower_bound: For the sigmoid gate.
        beta_sigmoid: Apply a sigmoid to beta first.

    Returns:
        `out`, like `v` and zero outside the sequences, and `final_state` or None. Both carry
        gradients.
    """
    check_scalars("kda", output_final_state=output_final_state)
    return run(
        output_final_state,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=flat(A_log),
        dt_bias=flat(dt_bias),
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        valid=valid,
        scale=scale,
        l2norm=l2norm,
        gate=gate_number("kda", gate),
        lower_bound=lower_bound,
        beta_sigmoid=beta_sigmoid,
    )


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    draft_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = False,
    gate: str = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_sigmoid: bool = False,
) -> Tensor:
    """`kda` for serving: it updates a pool of states in place, and has no gradient.

    Args:
        state: `[rows,HV,K,V]`, the pool. Without `state_indices`, it has a row for each sequence.
        state_indices: `[N]` distinct rows of the pool. A sequence with -1 is padding: it touches
            no state, and its output is zero.
        draft_indices: `[N,D]` further rows of the pool, or -1, with D at most 16. Row `[n,d]` gets
            sequence n's state after its step d, if it has that step. To roll back to there, pass
            that row in the next call's `state_indices`.

    The other arguments are those of `kda`, and T may be any length. Returns `out`, like `v`.
    """
    (out,) = DECODE.call(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=flat(A_log),
        dt_bias=flat(dt_bias),
        cu_seqlens=cu_seqlens,
        state=state,
        state_indices=state_indices,
        valid=valid,
        draft_indices=draft_indices,
        scale=scale,
        l2norm=l2norm,
        gate=gate_number("kda_decode", gate),
        lower_bound=lower_bound,
        beta_sigmoid=beta_sigmoid,
    )
    return out


def run(output_final_state: bool, **arguments: Any) -> KdaResult:
    if output_final_state:
        out, final_state = KDA.call(**arguments)
    else:
        (out,), final_state = KDA_WITHOUT_STATE.call(**arguments), None
    for observer in observers:
        observer(KDA.Arguments(**arguments))
    return KdaResult(out, final_state)


def gate_number(function: str, gate: str) -> int:
    if not isinstance(gate, str) or gate not in GATES:
        raise ValueError(f"{function}: gate must be one of {GATES}, got {gate!r}")
    return GATES.index(gate)


def flat(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not hasattr(parameter, "flatten") or len(parameter.shape) == 1:
        return parameter
    return parameter.flatten()


_TOKENS = ("q", "k", "v", "g", "beta", "out")
_INPUTS = "q k v g beta A_log dt_bias cu_seqlens"
_ATTRS = "scale l2norm gate lower_bound beta_sigmoid beta_scale state_v_first"


def _batched(call: Call) -> tuple[str, ...]:
    return (*_TOKENS, "initial_state", "valid", "final_state") if call.cu_seqlens is None else ()


def _decode_batched(call: Call) -> tuple[str, ...]:
    whole_rows = call.cu_seqlens is None and call.state_indices is None
    return (*_TOKENS, "state", "valid") if whole_rows else ()


def _by_head(call: Call) -> dict[str, int]:
    tokens = dict.fromkeys(_TOKENS, len(call.q.shape) - 2)
    return tokens | {"A_log": 0, "dt_bias": 0, "initial_state": 1, "final_state": 1, "state": 1}


def _backward(name: str, output_grads: str) -> Operator:
    return Operator(
        f"{name}_backward",
        function="kda",
        core="kda_backward",
        inputs=f"{_INPUTS} initial_state valid {output_grads}",
        attrs=_ATTRS,
        outputs="grad_q grad_k grad_v grad_g grad_beta grad_A_log grad_dt_bias grad_initial_state",
    )


_forward = partial(
    Operator,
    function="kda",
    core="kda",
    inputs=f"{_INPUTS} initial_state valid",
    attrs=_ATTRS,
    autocast="q k v",
    float32="initial_state",
    batched=_batched,
    by_channel=_by_head,
)

KDA_BACKWARD = _backward("kda", "grad_out grad_final_state")
KDA = _forward("kda", outputs="out final_state", backward=KDA_BACKWARD)
KDA_WITHOUT_STATE = _forward(
    "kda_without_state", outputs="out", backward=_backward("kda_without_state", "grad_out")
)

DECODE = Operator(
    "kda_decode",
    inputs=f"{_INPUTS} state state_indices valid draft_indices",
    attrs=_ATTRS,
    outputs="out",
    autocast="q k v",
    batched=_decode_batched,
    by_channel=_by_head,
    appended="valid draft_indices",
)

OPERATORS = (KDA, KDA_WITHOUT_STATE, DECODE)

declare_autocast("kda", float16="autocast", bfloat16="autocast")
declare_autocast("kda_decode", float16="autocast", bfloat16="autocast")
