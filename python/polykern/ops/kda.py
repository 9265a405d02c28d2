"""Kimi Delta Attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from polykern._arguments import check_scalars, sequence_count, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import (
    Allocator,
    Attr,
    Attrs,
    Input,
    Operator,
    Output,
    Tensor,
    Tensors,
    accumulator,
)

GATES = ("log", "softplus", "sigmoid")

# Each is called with the inputs and attrs of every `kda` call. A plain list, for torch.compile.
observers: list[Callable[[Tensors, Attrs], None]] = []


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
    inputs = (q, k, v, g, beta, A_log, dt_bias, cu_seqlens, initial_state, valid)
    attrs = (scale, l2norm, gate_number("kda", gate), lower_bound, beta_sigmoid, 1.0, False)
    return run(inputs, attrs, output_final_state)


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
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

    The other arguments are those of `kda`, and T may be any length. Returns `out`, like `v`.
    """
    inputs = (q, k, v, g, beta, _flat(A_log), _flat(dt_bias), cu_seqlens, state, state_indices)
    attrs = (scale, l2norm, gate_number("kda_decode", gate), lower_bound, beta_sigmoid, 1.0, False)
    return call(DECODE, inputs, attrs)[0]


def run(inputs: Tensors, attrs: Attrs, output_final_state: bool) -> KdaResult:
    """`kda` with the operator's own arguments, some of which only the drop-ins set."""
    inputs = (*inputs[:5], _flat(inputs[5]), _flat(inputs[6]), *inputs[7:])
    outputs = call(KDA if output_final_state else KDA_WITHOUT_STATE, inputs, attrs)
    for observer in observers:
        observer(inputs, attrs)
    return KdaResult(outputs[0], outputs[1] if output_final_state else None)


def gate_number(function: str, gate: str) -> int:
    if not isinstance(gate, str) or gate not in GATES:
        raise ValueError(f"{function}: gate must be one of {GATES}, got {gate!r}")
    return GATES.index(gate)


def _flat(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not hasattr(parameter, "flatten") or len(parameter.shape) == 1:
        return parameter
    return parameter.flatten()


def _allocate(new: Allocator, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensors:
    cu_seqlens, state_v_first = rest[4], rest[-1]
    if len(q.shape) != 4 and (len(q.shape) != 3 or cu_seqlens is None):
        raise wrong_shape("kda", "q", "[B,T,H,K], or [total,H,K] with cu_seqlens", q)
    if len(v.shape) != len(q.shape):
        raise wrong_shape("kda", "v", "[B,T,HV,V], with as many axes as q", v)
    sequences = sequence_count("kda", q.shape[0], cu_seqlens)
    sizes = (v.shape[-1], q.shape[-1]) if state_v_first else (q.shape[-1], v.shape[-1])
    return new.like(v), new.empty((sequences, v.shape[-2], *sizes), accumulator(new.dtype(q)), q)


def _allocate_out(new: Allocator, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensors:
    return (new.like(v),)


def _allocate_grads(new: Allocator, *values: Tensor) -> Tensors:
    inputs = [tensor for spec, tensor in zip(_INPUTS, values, strict=False) if spec.grad]
    return tuple([None if tensor is None else new.like(tensor) for tensor in inputs])


_TOKENS = ("q", "k", "v", "g", "beta", "out")


def _batched(*values: Tensor) -> tuple[str, ...]:
    cu_seqlens = values[7]
    return (*_TOKENS, "initial_state", "valid", "final_state") if cu_seqlens is None else ()


def _decode_batched(*values: Tensor) -> tuple[str, ...]:
    cu_seqlens, _, state_indices = values[7:10]
    return (*_TOKENS, "state") if cu_seqlens is None and state_indices is None else ()


_INPUTS = (
    *(Input(name, grad=True, autocast="policy") for name in ("q", "k", "v")),
    *(Input(name, grad=True) for name in ("g", "beta")),
    *(Input(name, optional=True, grad=True) for name in ("A_log", "dt_bias")),
    Input("cu_seqlens", optional=True),
    Input("initial_state", optional=True, grad=True, autocast="float32"),
    Input("valid", optional=True),
)
_ATTRS = (
    Attr("scale", "float?", None),
    Attr("l2norm", "bool", False),
    Attr("gate", "int", 0),
    Attr("lower_bound", "float?", None),
    Attr("beta_sigmoid", "bool", False),
    Attr("beta_scale", "float", 1.0),
    Attr("state_v_first", "bool", False),
)


def _differentiable(name: str, outputs: tuple[str, ...]) -> Operator:
    backward = Operator(
        f"{name}_backward",
        function="kda",
        lead="q",
        inputs=(
            *(Input(spec.name, optional=spec.optional) for spec in _INPUTS),
            *(Input(f"grad_{output}", optional=output != "out") for output in outputs),
        ),
        attrs=_ATTRS,
        outputs=[Output(f"grad_{spec.name}") for spec in _INPUTS if spec.grad],
        allocate=_allocate_grads,
        core="kda_backward",
    )
    return Operator(
        name,
        function="kda",
        lead="q",
        inputs=_INPUTS,
        attrs=_ATTRS,
        outputs=[Output(output, grad=True) for output in outputs],
        allocate=_allocate if "final_state" in outputs else _allocate_out,
        backward=backward,
        batched=_batched,
        core="kda",
    )


KDA = _differentiable("kda", ("out", "final_state"))
KDA_WITHOUT_STATE = _differentiable("kda_without_state", ("out",))

DECODE = Operator(
    "kda_decode",
    function="kda_decode",
    lead="q",
    inputs=(
        *(Input(spec.name, spec.optional, autocast=spec.autocast) for spec in _INPUTS[:8]),
        Input("state", written=True),
        Input("state_indices", optional=True),
    ),
    attrs=_ATTRS,
    outputs=(Output("out"),),
    allocate=_allocate_out,
    batched=_decode_batched,
)

OPERATORS = (KDA, KDA_WITHOUT_STATE, DECODE)

declare_autocast("kda", float16="autocast", bfloat16="autocast")
declare_autocast("kda_decode", float16="autocast", bfloat16="autocast")
