"""RWKV-4's wkv."""

from __future__ import annotations

from typing import NamedTuple

from polykern._arguments import sequence_count, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import (
    Allocator,
    Attr,
    Input,
    Operator,
    Output,
    Tensor,
    Tensors,
    accumulator,
)

_CHECKPOINT_STEPS = 64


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
    y, state, _ = call(WKV, (time_decay, time_first, k, v, state, cu_seqlens, valid))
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


def _allocate(
    new: Allocator,
    time_decay: Tensor,
    time_first: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    valid: Tensor | None,
) -> Tensors:
    shape = k.shape
    if len(shape) != 3 and (len(shape) != 2 or cu_seqlens is None):
        raise wrong_shape("wkv", "k", "[B,T,C], or [total,C] with cu_seqlens", k)
    rows, length, channels = shape if len(shape) == 3 else (1, *shape)
    sequences = sequence_count("wkv", rows, cu_seqlens)
    dtype = accumulator(new.dtype(k))
    return (
        new.like(k),
        new.empty((sequences, 3, channels), dtype, k),
        new.empty((rows, length // _CHECKPOINT_STEPS, 4, channels), dtype, k),
    )


def _allocate_grads(new: Allocator, *inputs: Tensor) -> Tensors:
    return tuple([None if tensor is None else new.like(tensor) for tensor in inputs[:5]])


def _batched(*inputs: Tensor) -> tuple[str, ...]:
    *_, cu_seqlens, _ = inputs
    if cu_seqlens is not None:
        return ()
    return ("k", "v", "state", "valid", "y", "final_state", "checkpoints")


_INPUTS = (
    Input("time_decay", grad=True),
    Input("time_first", grad=True),
    Input("k", grad=True, autocast="policy"),
    Input("v", grad=True, autocast="policy"),
    Input("state", optional=True, grad=True, autocast="float32"),
    Input("cu_seqlens", optional=True),
    Input("valid", optional=True),
)
_READ_ONLY = tuple(Input(spec.name, optional=spec.optional) for spec in _INPUTS)
_GRADS = ("grad_time_decay", "grad_time_first", "grad_k", "grad_v")

WKV_BACKWARD = Operator(
    "wkv_backward",
    function="wkv",
    lead="k",
    inputs=(
        *_READ_ONLY,
        Input("checkpoints"),
        Input("grad_y"),
        Input("grad_final_state", optional=True),
    ),
    outputs=[Output(name) for name in (*_GRADS, "grad_state")],
    allocate=_allocate_grads,
)

WKV = Operator(
    "wkv",
    function="wkv",
    lead="k",
    inputs=_INPUTS,
    outputs=(Output("y", grad=True), Output("final_state", grad=True), Output("checkpoints")),
    allocate=_allocate,
    backward=WKV_BACKWARD,
    batched=_batched,
)

# RWKV-4's extension is handed w = -exp(time_decay), and fills its caller's buffers.
_GIVEN_W = {"decay_is_w": True}

WKV_INTO = Operator(
    "_wkv_into",
    function="wkv",
    lead="k",
    inputs=(*_READ_ONLY[:4], Input("y", written=True)),
    core="wkv",
    constants=_GIVEN_W,
)

WKV_CHECKPOINTS = Operator(
    "_wkv_checkpoints",
    function="wkv",
    lead="k",
    inputs=_READ_ONLY[:4],
    outputs=[Output(spec.name) for spec in WKV.outputs],
    allocate=lambda new, w, u, k, v: _allocate(new, w, u, k, v, None, None, None),
    core="wkv",
    constants=_GIVEN_W,
)

WKV_GRADS_INTO = Operator(
    "_wkv_grads_into",
    function="wkv",
    lead="k",
    inputs=(
        *_READ_ONLY[:4],
        Input("checkpoints"),
        Input("grad_y"),
        *(Input(name, written=True) for name in _GRADS),
    ),
    attrs=(Attr("add_parameter_grads", "bool", False),),
    core="wkv_backward",
    constants=_GIVEN_W,
)

OPERATORS = (WKV, WKV_INTO, WKV_CHECKPOINTS, WKV_GRADS_INTO)

declare_autocast("wkv", float16="autocast", bfloat16="autocast")
