"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

from polykern._arguments import check_scalars
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import Allocator, Attr, Input, Operator, Output, Tensor, Tensors


def rope(
    *xs: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    base: float = 10000.0,
    rotary_dim: int | None = None,
    inplace: bool = False,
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

    Returns:
        A tensor for one input, and a tuple for more.
    """
    check_scalars("rope", inplace=inplace)
    count = len(xs)
    if not 1 <= count <= 3:
        raise ValueError(f"rope: xs must be one to three tensors, got {count}")
    if xs[-1] is None or (count == 3 and xs[1] is None):
        raise TypeError("rope: xs must all be tensors, got None")
    inputs = xs + (None,) * (3 - count) + (cos, sin, positions)
    attrs = (interleaved, base, rotary_dim, False)
    if inplace:
        call(ROPE_IN_PLACE, inputs, attrs)
        outputs = xs
    else:
        outputs = call(ROPE, inputs, attrs)
    return outputs[0] if count == 1 else outputs[:count]


def _allocate(new: Allocator, q: Tensor, k: Tensor | None, v: Tensor | None, *_: object) -> Tensors:
    return new.like(q), None if k is None else new.like(k), None if v is None else new.like(v)


def _batched(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, *attrs: object
) -> list[str]:
    *_, time_major = attrs
    if len(q.shape) != 4 or time_major:
        return []
    names = [*_NAMES, *_OUTPUTS]
    for name, tensor, rank in (("cos", cos, 3), ("sin", sin, 3), ("positions", positions, 2)):
        if tensor is not None and len(tensor.shape) == rank and tensor.shape[0] != 1:
            names.append(name)
    return names


_NAMES = ("q", "k", "v")
_OUTPUTS = ("q_out", "k_out", "v_out")
_ANGLES = tuple(Input(name, optional=True) for name in ("cos", "sin", "positions"))
_ATTRS = (
    Attr("interleaved", "bool", False),
    Attr("base", "float", 10000.0),
    Attr("rotary_dim", "int?", None),
    Attr("time_major", "bool", False),
)

ROPE_BACKWARD = Operator(
    "rope_backward",
    function="rope",
    lead="grad_q_out",
    inputs=(*(Input(f"grad_{x}_out", optional=x != "q") for x in _NAMES), *_ANGLES),
    attrs=_ATTRS,
    outputs=[Output(f"grad_{x}") for x in _NAMES],
    allocate=_allocate,
    core="rope",
    aliases={**{x: f"grad_{x}_out" for x in _NAMES}, **{f"{x}_out": f"grad_{x}" for x in _NAMES}},
    constants={"transposed": True},
)

ROPE = Operator(
    "rope",
    function="rope",
    lead="q",
    inputs=(*(Input(x, optional=x != "q", grad=True, autocast="policy") for x in _NAMES), *_ANGLES),
    attrs=_ATTRS,
    outputs=[Output(name, grad=True) for name in _OUTPUTS],
    allocate=_allocate,
    backward=ROPE_BACKWARD,
    batched=_batched,
)

ROPE_IN_PLACE = Operator(
    "rope_",
    function="rope",
    lead="q",
    inputs=(*(Input(x, optional=x != "q", written=True) for x in _NAMES), *_ANGLES),
    attrs=_ATTRS,
    batched=_batched,
    core="rope",
    aliases=dict(zip(_OUTPUTS, _NAMES, strict=True)),
)

OPERATORS = (ROPE, ROPE_IN_PLACE)

declare_autocast("rope", float16="autocast", bfloat16="autocast")
