"""RWKV-4's wkv."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from polykern._arguments import wrong_shape
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor


class WkvResult(NamedTuple):
    y: Tensor
    state: Tensor


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    valid: Tensor | None = None,
) -> WkvResult:
    """RWKV-4's weighted average of the values so far, for each channel.

    Args:
        time_decay: `[C]`, the raw parameter. Each step decays the past by `exp(-exp(time_decay))`.
        time_first: `[C]`, added to the current step's key.
        k: `[B,T,C]`, or `[total,C]` or `[1,total,C]` with `cu_seqlens`.
        v: Like `k`.
        state: `[N,3,C]`, as an earlier call returned it. It is empty if None, or where b is 0.
        cu_seqlens: `[N+1]` offsets of packed sequences.
        valid: `[B,2]`, the first step and the end of each padded row.

    Returns:
        `y`, like `k` and zero outside the sequences, and the `state` after each one's last step.
        Both carry gradients.
    """
    y, state, _ = WKV.call(
        time_decay=time_decay,
        time_first=time_first,
        k=k,
        v=v,
        state=state,
        cu_seqlens=cu_seqlens,
        valid=valid,
    )
    return WkvResult(y, state)


def check_sizes(batch: int, length: int, channels: int, k: Tensor) -> None:
    """For the drop-ins, whose callers repeat k's sizes. A size below 0 is unknown as yet."""
    stated, shape = [batch, length, channels], getattr(k, "shape", None)
    if shape is None:
        return
    if len(shape) != 3 or any(
        isinstance(said, int) and size >= 0 and said != size
        for said, size in zip(stated, shape, strict=False)
    ):
        raise wrong_shape("wkv", "k", f"[B,T,C] = {stated}", k)


def stateless_wkv(B: int, T: int, C: int, w: Tensor, u: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`wkv(w, u, k, v).y`, under RWKV-4's own signature. `w` is the raw `time_decay`."""
    check_sizes(B, T, C, k)
    return wkv(w, u, k, v).y


def _batched(call: Call) -> tuple[str, ...]:
    if call.cu_seqlens is not None:
        return ()
    return ("k", "v", "state", "valid", "y", "final_state", "checkpoints")


def _by_channel(_: Call) -> dict[str, int]:
    names = ("k", "v", "time_decay", "time_first", "state", "y", "final_state", "checkpoints")
    return dict.fromkeys(names, -1)


_INPUTS = "time_decay time_first k v"
_BACKWARD_INPUTS = f"{_INPUTS} state cu_seqlens valid checkpoints grad_y grad_final_state"
_GRADS = "grad_time_decay grad_time_first grad_k grad_v"

WKV_BACKWARD = Operator(
    "wkv_backward",
    function="wkv",
    lead="k",
    inputs=_BACKWARD_INPUTS,
    outputs=f"{_GRADS} grad_state",
)

WKV = Operator(
    "wkv",
    lead="k",
    inputs=f"{_INPUTS} state cu_seqlens valid",
    outputs="y final_state checkpoints",
    backward=WKV_BACKWARD,
    autocast="k v",
    float32="state",
    batched=_batched,
    by_channel=_by_channel,
)

# What a rank's span does to the state, and to its gradient.
WKV_STATE = Operator(
    "_wkv_state",
    function="wkv",
    core="wkv",
    lead="k",
    inputs=f"{_INPUTS} state cu_seqlens valid",
    outputs="final_state",
    autocast="k v",
    float32="state",
)
WKV_GRAD_STATE = Operator(
    "_wkv_grad_state",
    function="wkv",
    core="wkv_backward",
    lead="k",
    inputs=_BACKWARD_INPUTS,
    outputs="grad_time_decay grad_time_first grad_state",
)

# RWKV-4's extension is handed w = -exp(time_decay), and fills its caller's buffers.
_given_w = partial(Operator, function="wkv", lead="k", constants={"decay_is_w": True})

WKV_INTO = _given_w("_wkv_into", core="wkv", inputs=f"{_INPUTS} y")
WKV_CHECKPOINTS = _given_w(
    "_wkv_checkpoints", core="wkv", inputs=_INPUTS, outputs="y final_state checkpoints"
)
WKV_GRADS_INTO = _given_w(
    "_wkv_grads_into",
    core="wkv_backward",
    inputs=f"{_INPUTS} checkpoints grad_y {_GRADS}",
    attrs="add_parameter_grads",
)

OPERATORS = (WKV, WKV_STATE, WKV_GRAD_STATE, WKV_INTO, WKV_CHECKPOINTS, WKV_GRADS_INTO)

declare_autocast("wkv", float16="autocast", bfloat16="autocast")
