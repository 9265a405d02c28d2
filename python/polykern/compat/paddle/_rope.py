from __future__ import annotations

from polykern._arguments import type_name, wrong_shape
from polykern._operator import Tensor, Tensors
from polykern.ops import rope


def _rope_table(name: str, table: Tensor) -> Tensor:
    function = "fused_rotary_position_embedding"
    if not hasattr(table, "shape"):
        raise TypeError(f"{function}: {name} must be a tensor, got {type_name(table)}")
    shape = table.shape
    if len(shape) == 4 and shape[0] == 1 and shape[2] == 1:
        return table[0, :, 0]
    if len(shape) != 2:
        raise wrong_shape(function, name, "[L,R] or [1,L,1,R]", table)
    return table


def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> Tensors:
    """Returns rotated `(q, k, v)`, with None for each that was None.

    As in Paddle, `use_neox_rotary_style=True` pairs neighbouring channels, and tables narrower
    than the head rotate only that many channels.
    """
    rotary_dim = None
    if sin is None or cos is None:
        if position_ids is not None:
            raise ValueError(
                "fused_rotary_position_embedding: position_ids must be None without sin and cos, "
                "got a tensor"
            )
        if not use_neox_rotary_style:
            raise ValueError(
                "fused_rotary_position_embedding: use_neox_rotary_style must be True without sin "
                "and cos, got False"
            )
        sin = cos = None
    else:
        sin, cos = _rope_table("sin", sin), _rope_table("cos", cos)
        # Under to_static, a width of -1 is not known yet, and is then taken to be the head's.
        rotary_dim = cos.shape[1] if cos.shape[1] >= 0 else None
    return rope.ROPE.call(
        q=q,
        k=k,
        v=v,
        cos=cos,
        sin=sin,
        positions=position_ids,
        interleaved=use_neox_rotary_style,
        base=rotary_emb_base,
        rotary_dim=rotary_dim,
        time_major=time_major,
    )
