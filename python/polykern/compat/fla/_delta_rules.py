"""Drop-ins for flash-linear-attention's delta rules."""

from __future__ import annotations

import math
from typing import Any

from polykern._allocation import DTYPES
from polykern._arguments import check_numbers, check_scalars, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Tensor
from polykern.compat._checks import check_floats
from polykern.ops import kda as _kda
from polykern.ops.quantize import dtype_number

# These only tune fla's kernels, so any value gives the result that was asked for.
_HINTS = ("chunk_size", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs")


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(o, final_state)`, with o in q's dtype. Any gate is safe without `safe_gate`."""
    return _run(
        "chunk_kda",
        (q, k, v, g, beta, initial_state, cu_seqlens),
        (use_gate_in_kernel, A_log, dt_bias, lower_bound),
        (scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        (output_final_state, state_v_first),
        {
            "return_intermediate_states": return_intermediate_states,
            "cp_context": cp_context,
            **kwargs,
        },
        dtype_of=q,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(o, final_state)`, with o in v's dtype. Unlike fla's, it has gradients."""
    _refuse_beta_by_channel("fused_recurrent_kda", beta)
    return _run(
        "fused_recurrent_kda",
        (q, k, v, g, beta, initial_state, cu_seqlens),
        (use_gate_in_kernel, A_log, dt_bias, lower_bound),
        (scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        (output_final_state, state_v_first),
        kwargs,
        dtype_of=v,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` with one gate a head: g is `[B,T,HV]`, and A_log and dt_bias are `[HV]`."""
    return _run(
        "chunk_gated_delta_rule",
        (q, k, v, g, beta, initial_state, cu_seqlens),
        (use_gate_in_kernel, A_log, dt_bias, None),
        (scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        (output_final_state, state_v_first),
        kwargs,
        dtype_of=q,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule`, where gk adds a log decay for each key channel, and g and beta
    default to 0 and 1. Unlike fla's, it has gradients."""
    function = "fused_recurrent_gated_delta_rule"
    _refuse_beta_by_channel(function, beta)
    check_scalars(function, use_gate_in_kernel=use_gate_in_kernel)
    library = check_floats(function, q=q, v=v, **({} if gk is None else {"gk": gk, "g": g})).library
    for name, tensor, axes in (("q", q, "[B,T,H,K]"), ("v", v, "[B,T,HV,V]")):
        if len(getattr(tensor, "shape", ())) != 4 or not tensor.shape[3]:
            find_shim(function, name, tensor)
            raise wrong_shape(function, name, axes, tensor)
    if use_gate_in_kernel and g is None:
        raise ValueError(f"{function}: g must be given with use_gate_in_kernel, got None")
    if gk is not None and use_gate_in_kernel:
        raise NotImplementedError(f"{function}: gk is not supported with use_gate_in_kernel")
    if gk is not None:
        for name, gate, shape in (("gk", gk, [*v.shape[:3], q.shape[-1]]), ("g", g, v.shape[:3])):
            if gate is not None and list(gate.shape) != list(shape):
                raise wrong_shape(function, name, str(list(shape)), gate)
        g = gk if g is None else _cast(function, "gk", gk) + _cast(function, "g", g)[..., None]
    g = library.zeros_like(v[..., 0]) if g is None else g
    beta = library.ones_like(v[..., 0]) if beta is None else beta
    return _run(
        function,
        (q, k, v, g, beta, initial_state, cu_seqlens),
        (use_gate_in_kernel, A_log, dt_bias, None),
        (scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        (output_final_state, state_v_first),
        {"gv": gv, **kwargs},
        dtype_of=v,
    )


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: Any = "float32",
) -> Tensor:
    """The log decay of a raw `[...,H,K]` gate, by `kda`'s "softplus" or "sigmoid" formula."""
    function = "fused_kda_gate"
    shim = check_floats(function, g=g, A_log=A_log, dt_bias=dt_bias)
    dtype = DTYPES[dtype_number(function, output_dtype)]
    if len(g.shape) < 2:
        raise wrong_shape(function, "g", "[...,H,K]", g)
    check_numbers(function, lower_bound=0 if lower_bound is None else lower_bound)
    heads, size = g.shape[-2:]
    z, rate = _cast(function, "g", g), 1.0
    if dt_bias is not None:
        z = z + _parameter(function, "dt_bias", dt_bias, [heads, size])
    if A_log is not None:
        rate = shim.library.exp(_parameter(function, "A_log", A_log, [heads, 1]))
    if lower_bound is None:
        return shim.cast(-rate * shim.softplus(z), dtype)
    return shim.cast(float(lower_bound) * shim.library.exp(-shim.softplus(-rate * z)), dtype)


def _parameter(function: str, name: str, tensor: Tensor, shape: list[int]) -> Tensor:
    tensor = _cast(function, name, tensor)
    if math.prod(tensor.shape) != math.prod(shape):
        raise wrong_shape(function, name, f"[{math.prod(shape)}]", tensor)
    return tensor.reshape(shape)


def _refuse_beta_by_channel(function: str, beta: Tensor) -> None:
    if len(getattr(beta, "shape", ())) == 4:
        raise NotImplementedError(
            f"{function}: beta must have shape [B,T,HV], got {list(beta.shape)}"
        )


def _run(
    function: str,
    tensors: tuple[Tensor, ...],
    gate_options: tuple[bool, Tensor, Tensor, float | None],
    options: tuple[float | None, bool, bool, bool],
    state_options: tuple[bool, bool],
    others: dict[str, Any],
    dtype_of: Tensor,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta, state, cu_seqlens = tensors
    scale, l2norm, beta_sigmoid, doubled = options
    output_final_state, state_v_first = state_options
    raw_gate, A_log, dt_bias, lower_bound = gate_options
    check_scalars(
        function,
        output_final_state=output_final_state,
        use_gate_in_kernel=raw_gate,
        use_beta_sigmoid_in_kernel=beta_sigmoid,
        allow_neg_eigval=doubled,
        state_v_first=state_v_first,
    )
    if not raw_gate:
        A_log = dt_bias = lower_bound = None
    for name, value in others.items():
        if name == "transpose_state_layout":
            state_v_first = state_v_first or value
        elif name not in _HINTS and value is not None and value is not False:
            raise NotImplementedError(f"{function}: {name} is not supported")
    if doubled and not beta_sigmoid:
        raise ValueError(f"{function}: allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    gate = "log" if not raw_gate else "softplus" if lower_bound is None else "sigmoid"
    if gate == "softplus" and A_log is None:
        raise ValueError(f"{function}: A_log must be given with use_gate_in_kernel, got None")

    # fla takes q, k, v and states in any mix of dtypes.
    mixed = len({getattr(x, "dtype", None) for x in (q, k, v)}) > 1
    if mixed:
        q, k, v = (_cast(function, name, x) for name, x in (("q", q), ("k", k), ("v", v)))
    if "16" in str(getattr(state, "dtype", "")):
        state = _cast(function, "initial_state", state)
    out, final_state = _kda.run(
        output_final_state,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=_kda.flat(A_log),
        dt_bias=_kda.flat(dt_bias),
        cu_seqlens=cu_seqlens,
        initial_state=state,
        scale=scale,
        l2norm=l2norm,
        gate=_kda.GATES.index(gate),
        lower_bound=lower_bound,
        beta_sigmoid=beta_sigmoid,
        state_v_first=state_v_first,
        beta_scale=2.0 if doubled else 1.0,
    )
    if mixed:
        shim = find_shim(function, "q", out)
        out = shim.cast(out, shim.dtype(dtype_of))
    return out, final_state


def _cast(function: str, name: str, tensor: Tensor) -> Tensor:
    shim = find_shim(function, name, tensor)
    return shim.cast(tensor, "float32") if "float16" in shim.dtype(tensor) else tensor
