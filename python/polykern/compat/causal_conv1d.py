"""Drop-ins for the causal-conv1d package, whose tensors are `[B,C,T]`."""

from __future__ import annotations

from typing import Any

import numpy as np

import polykern as pk
from polykern._arguments import check_scalars as _check_scalars
from polykern._arguments import wrong_shape as _wrong_shape
from polykern._dispatch import find_shim as _find_shim
from polykern._dispatch import trace_whole
from polykern._operator import Tensor
from polykern._shim import Shim as _Shim
from polykern.compat import _checks

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Returns the result, or with `return_final_states` also the `[B,C,W-1]` states."""
    function = "causal_conv1d_fn"
    shim = _checks.check_floats(
        function, x=x, initial_states=initial_states, final_states_out=final_states_out
    )
    _checks.check_rank(function, "x", x, "[B,C,T]")
    _checks.check_rank(function, "initial_states", initial_states, "[B,C,W-1]")
    _check_scalars(function, return_final_states=return_final_states)
    activation, x = _checks.silu_or_none(function, activation), shim.transposed(x)
    if seq_idx is not None:
        if initial_states is not None or return_final_states:
            raise ValueError(f"{function}: seq_idx must be None with initial or final states")
        return shim.transposed(_packed(shim, x, weight, bias, seq_idx, activation))

    state = None if initial_states is None else shim.transposed(initial_states)
    y, state = pk.causal_conv1d(
        x,
        weight,
        bias,
        activation=activation,
        initial_state=state,
        output_final_state=return_final_states,
    )
    if state is None:
        return shim.transposed(y)
    state = shim.transposed(state)
    if final_states_out is None:
        return shim.transposed(y), state
    if tuple(final_states_out.shape) != tuple(state.shape):
        raise _wrong_shape(function, "final_states_out", str(list(state.shape)), final_states_out)
    final_states_out[:] = shim.cast(state, shim.dtype(final_states_out))
    return shim.transposed(y), final_states_out


def _packed(
    shim: _Shim, x: Tensor, weight: Tensor, bias: Tensor, seq_idx: Tensor, activation: str | None
) -> Tensor:
    """Waits for `seq_idx`, since the number of sequences rests on its values."""
    function = "causal_conv1d_fn"
    if _find_shim(function, "seq_idx", seq_idx) is not shim or "int" not in shim.dtype(seq_idx):
        raise TypeError(f"{function}: seq_idx must be {shim.kind} of integers")
    if tuple(seq_idx.shape) != tuple(x.shape)[:2]:
        raise _wrong_shape(function, "seq_idx", str(list(x.shape)[:2]), seq_idx)
    numbers = shim.to_host(seq_idx)
    starts = numbers != np.roll(numbers, 1, 1)
    starts[:, :1] = True
    offsets = shim.from_host(np.append(np.flatnonzero(starts), starts.size), x)
    y, _ = pk.causal_conv1d(
        shim.flatten(x, 0, 1), weight, bias, activation=activation, cu_seqlens=offsets
    )
    y = y.reshape(list(x.shape))
    if (numbers >= 0).all():
        return y
    return shim.library.where((seq_idx >= 0)[:, :, None], y, shim.library.zeros_like(y))


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is `[B,C]` or `[B,C,T]`. `conv_state` is `[N,C,L]` with L ≥ W-1, and is updated."""
    function = "causal_conv1d_update"
    shim = _checks.check_floats(function, x=x, conv_state=conv_state)
    _checks.check_floats(function, conv_state=conv_state)
    if cache_seqlens is not None:
        raise NotImplementedError(f"{function}: cache_seqlens is not supported")
    if not (is_one := len(x.shape) == 2):
        _checks.check_rank(function, "x", x, "[B,C,T]")
    _checks.check_rank(function, "conv_state", conv_state, "[N,C,L]")
    x, weight, bias = (
        shim.detach(t) if isinstance(t, shim.tensor_types) else t for t in (x, weight, bias)
    )
    # Paddle's graphs write neither to a view nor to a tensor that has one.
    state = shim.transposed(conv_state) if shim.has_views() else shim.transposed(conv_state * 1) * 1
    y = pk.causal_conv1d_decode(
        x[:, None] if is_one else shim.transposed(x),
        weight,
        state,
        bias,
        activation=_checks.silu_or_none(function, activation),
        state_indices=conv_state_indices,
    )
    if not shim.has_views():
        shim.assign(conv_state, shim.transposed(state))
    return y[:, 0] if is_one else shim.transposed(y)


trace_whole(globals())
