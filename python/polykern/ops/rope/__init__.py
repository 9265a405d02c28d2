"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._operator import Call, Operator, Tensor


def rope(
    *xs: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    base: float = 10000.0,
    rotary_dim: int | None = None,
    inplace: bool = False,
    norm_weights: Sequence[Tensor | None] | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
) -> Any:
    """Rotates pairs of channels by angles that depend on the position, in one launch.

    Args:
        xs: One to three `[B,S,H,D]` or `[total,H,D]` tensors, each with its own H. Errors call
            them q, k and v.
        cos: `[L,W]`, `[B,S,W]` or `[1,S,W]`, with W = R or R/2. If None, angles come from `base`.
        sin: Like `cos`.
        positions: `[B,S]` or `[S]`: rows of an `[L,W]` table, or positions for generated angles.
        interleaved: Pair channels 2i and 2i + 1, instead of i and i + R/2.
        base: Without tables, pair i turns by `position * base ** (-2 * i / R)`.
        rotary_dim: R, the number of leading channels to rotate. It defaults to D, and must be
            given if the tables are not D wide.
        inplace: Overwrite and return `xs`, which must not need gradients.
        norm_weights: One `[D]` weight for each of `xs`. Each head then passes through `rms_norm`
            before the rotation. A weight of None gives a norm with a scale of 1.
        eps: That norm's `eps`.
        norm_offset: That norm's `offset`.

    Returns:
        A tensor for one input, and a tuple for more.
    """
    if inplace is not False:  # The check is a twentieth of a small call.
        check_scalars("rope", inplace=inplace)
    count = len(xs)
    if not 1 <= count <= 3:
        raise ValueError(f"rope: xs must be one to three tensors, got {count}")
    if xs[-1] is None or (count == 3 and xs[1] is None):
        raise TypeError("rope: xs must all be tensors, got None")
    q, k, v = xs + (None,) * (3 - count)
    if norm_weights is not None:
        q_weight, k_weight, v_weight = _weights(norm_weights, count, inplace)
        outputs = NORM_ROPE.call(
            q=q,
            k=k,
            v=v,
            cos=cos,
            sin=sin,
            positions=positions,
            q_weight=q_weight,
            k_weight=k_weight,
            v_weight=v_weight,
            interleaved=interleaved,
            base=base,
            rotary_dim=rotary_dim,
            eps=eps,
            norm_offset=norm_offset,
        )
        return outputs[0] if count == 1 else outputs[:count]
    outputs = (ROPE_IN_PLACE if inplace else ROPE).call(
        q=q,
        k=k,
        v=v,
        cos=cos,
        sin=sin,
        positions=positions,
        interleaved=interleaved,
        base=base,
        rotary_dim=rotary_dim,
    )
    if inplace:
        outputs = xs
    return outputs[0] if count == 1 else outputs[:count]


def _weights(given: Any, count: int, inplace: bool) -> tuple[Tensor | None, ...]:
    if not isinstance(given, tuple | list) or len(given) != count:
        raise ValueError(
            f"rope: norm_weights must hold one weight or None for each of the {count} xs"
        )
    if inplace:
        raise ValueError("rope: inplace must be False with norm_weights, got True")
    return (*given, *(None,) * (3 - count))


def _batched(call: Call) -> list[str]:
    if len(call.q.shape) != 4 or getattr(call, "time_major", False):
        return []
    names = ["q", "k", "v", "q_out", "k_out", "v_out"]
    for name, rank in (("cos", 3), ("sin", 3), ("positions", 2)):
        tensor = getattr(call, name)
        if tensor is not None and len(tensor.shape) == rank and tensor.shape[0] != 1:
            names.append(name)
    return names


def _by_head(_: Call) -> dict[str, int]:
    return dict.fromkeys(("q", "k", "v", "q_out", "k_out", "v_out"), -2)


_ATTRS = "interleaved base rotary_dim time_major"

ROPE_BACKWARD = Operator(
    "rope_backward",
    function="rope",
    core="rope",
    inputs="grad_q_out grad_k_out grad_v_out cos sin positions",
    attrs=_ATTRS,
    outputs="grad_q grad_k grad_v",
    aliases={x: f"grad_{x}_out" for x in "qkv"} | {f"{x}_out": f"grad_{x}" for x in "qkv"},
    constants={"transposed": True},
)

ROPE = Operator(
    "rope",
    inputs="q k v cos sin positions",
    attrs=_ATTRS,
    outputs="q_out k_out v_out",
    backward=ROPE_BACKWARD,
    autocast="q k v",
    batched=_batched,
    by_channel=_by_head,
)

ROPE_IN_PLACE = Operator(
    "rope_",
    function="rope",
    core="rope",
    inputs="q k v cos sin positions",
    attrs=_ATTRS,
    batched=_batched,
    by_channel=_by_head,
    aliases={f"{x}_out": x for x in "qkv"},
)

_NORMED = "q k v cos sin positions q_weight k_weight v_weight"
_NORM_ATTRS = "interleaved base rotary_dim eps norm_offset"

NORM_ROPE = Operator(
    "norm_rope",
    function="rope",
    inputs=_NORMED,
    attrs=_NORM_ATTRS,
    outputs="q_out k_out v_out",
    backward=Operator(
        "norm_rope_backward",
        function="rope",
        inputs=f"{_NORMED} grad_q_out grad_k_out grad_v_out",
        attrs=_NORM_ATTRS,
        outputs="grad_q grad_k grad_v grad_q_weight grad_k_weight grad_v_weight",
    ),
    autocast="q k v",
    batched=_batched,
    by_channel=_by_head,
)

OPERATORS = (ROPE, ROPE_IN_PLACE, NORM_ROPE)

declare_autocast("rope", float16="autocast", bfloat16="autocast")
