from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import polykern as pk
from benchmarks.workload import (
    Run,
    Setup,
    Tensor,
    Workload,
    array,
    kimi_linear_without_fla,
    require_close,
)
from polykern.ops.kda import reference

_CHECKED_STEPS = 200


def _inputs(
    shape: tuple[int, int, int],
    device: str,
    dtype: torch.dtype,
    size: int,
    gate: str,
    shift: float,
    group: int | None = None,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """With a `group` of value heads for each key head, each has one gate."""
    *tokens, key_heads = shape
    heads = key_heads * (group or 1)
    gates = (heads,) if group else (heads, size)
    normal = partial(torch.randn, device=device, dtype=dtype)
    tensors = {
        "q": normal(*shape, size),
        "k": normal(*shape, size),
        "v": normal(*tokens, heads, size),
        "g": normal(*tokens, *gates).add_(shift),
        "beta": normal(*tokens, heads),
        "A_log": torch.randn(heads, device=device) * 0.1,
        "dt_bias": torch.randn(gates, device=device).flatten() * 0.1,
    }
    bound = -5.0 if gate == "sigmoid" else None
    return tensors, {"l2norm": True, "gate": gate, "lower_bound": bound, "beta_sigmoid": True}


def _last_head(tensors: dict[str, Tensor], steps: slice) -> dict[str, Any]:
    """Of the last row, as arrays."""
    size = len(tensors["dt_bias"]) // len(tensors["A_log"])
    parameters = {"A_log": tensors["A_log"][-1:], "dt_bias": tensors["dt_bias"][-size:]}
    return {
        n: array(parameters[n] if n in parameters else x[-1:, steps, -1:])
        for n, x in tensors.items()
    }


def _fla_options(options: dict[str, Any]) -> dict[str, Any]:
    flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    return dict.fromkeys(flags, True) | {"lower_bound": options["lower_bound"]}


def _make_keys_alike(heads: slice, tensors: dict[str, Tensor]) -> None:
    """Their mean cosine is 0.94."""
    keys = tensors["k"][:, :, heads]
    keys.copy_(keys[:, :1] + keys / 4)


def _pad_a_row(tensors: dict[str, Tensor]) -> None:
    """Its second half repeats one token."""
    for name in ("q", "k", "v", "g", "beta"):
        row = tensors[name][-1]
        row[len(row) // 2 :] = row[0]


def _setup(
    shape: tuple[int, int, int],
    device: str,
    *,
    gate: str = "sigmoid",
    shift: float = 0.0,
    size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    sequences: int | None = None,
    empty_sequences: int | None = None,
    group: int | None = None,
    edit: Callable[[dict[str, Tensor]], None] = lambda tensors: None,
    peers: bool = False,
) -> Setup:
    tensors, options = _inputs(shape, device, dtype, size, gate, shift, group)
    edit(tensors)
    inputs = [x.requires_grad_() for x in tensors.values()]
    length, first, offsets = shape[1], 0, None
    if sequences:
        cuts = torch.randint(length - _CHECKED_STEPS, (sequences - 1,)).sort().values.tolist()
        first, offsets = cuts[-1], torch.tensor([0, *cuts, length], device=device)
    if empty_sequences is not None:
        offsets = torch.tensor([0] + [length] * (1 + empty_sequences), device=device)

    def ours() -> Tensor:
        return pk.kda(**tensors, **options, cu_seqlens=offsets).out

    def check() -> None:
        """One head's outputs in the last sequence, and the gradients of its first steps."""
        out, steps = ours(), slice(first, first + _CHECKED_STEPS)
        expected, _ = reference.kda(**_last_head(tensors, slice(first, None)), **options)
        require_close("out", out[-1:, first:, -1:], expected, dtype)
        grad_out = torch.zeros_like(out)
        grad_out[-1, steps, -1].normal_()
        got = dict(zip(tensors, torch.autograd.grad(out, inputs, grad_out), strict=True))
        grads = reference.kda_grads(
            array(grad_out[-1:, steps, -1:]), 0, **_last_head(tensors, steps), **options
        )
        for name, grad in _last_head(got, steps).items():
            if grad.size > 1:  # One number may cancel to nearly nothing.
                require_close(name, torch.tensor(grad), grads[name], dtype)

    def fla() -> Run:
        from fla.ops.kda import chunk_kda

        return lambda: chunk_kda(**tensors, **_fla_options(options), safe_gate=True)[0]

    def transformers() -> Run:
        chunked = kimi_linear_without_fla().chunk_kimi_delta_attention
        q, k, v, g, beta = (x.detach() for x in inputs[:5])
        activated = (q, k, v, -5 * g.sigmoid(), beta.sigmoid())
        return lambda: chunked(*activated, use_qk_l2norm_in_kernel=True)[0]

    on_cpu, read = device == "cpu", sum(tensors[name].nbytes for name in "qkvg")
    written = tensors["v"].nbytes
    return Setup(
        ours,
        check,
        ({"transformers": transformers} if on_cpu else {"fla": fla}) if peers else {},
        [read + written, 3 * read + 2 * written],
        () if on_cpu and peers else inputs,
    )


def _decode(rows: int, heads: int, device: str) -> Setup:
    tensors, options = _inputs((rows, 1, heads), device, torch.bfloat16, 128, "sigmoid", 0)
    state = torch.randn(rows, heads, 128, 128, device=device)

    def ours() -> Tensor:
        return pk.kda_decode(**tensors, state=state, **options)

    def check() -> None:
        out, final = reference.kda(
            **_last_head(tensors, slice(None)), initial_state=array(state[-1:, -1:]), **options
        )
        require_close("out", ours()[-1:, :, -1:], out, torch.bfloat16)
        require_close("state", state[-1:, -1:], final, torch.float32)

    def fla() -> Run:
        from fla.ops.kda import fused_recurrent_kda

        states = {"initial_state": state, "output_final_state": True}
        return lambda: fused_recurrent_kda(**tensors, **states, **_fla_options(options))[0]

    return Setup(ours, check, {"fla": fla}, [2 * state.nbytes])


def _serving(singles: int, prompt: int, heads: int, device: str) -> Setup:
    tensors, options = _inputs(
        (1, singles + prompt, heads), device, torch.bfloat16, 128, "sigmoid", 0
    )
    state = torch.randn(singles + 1, heads, 128, 128, device=device)
    offsets = torch.tensor([*range(singles + 1), singles + prompt], device=device)
    tokens = {name: x for name, x in tensors.items() if x.ndim > 1}
    first = tensors | {name: x[0, :singles, None] for name, x in tokens.items()}
    last = tensors | {name: x[:, singles:] for name, x in tokens.items()}

    def ours() -> Tensor:
        return pk.kda_decode(**tensors, state=state, cu_seqlens=offsets, **options)

    def apart() -> Tensor:
        pk.kda_decode(**first, state=state[:-1], **options)
        return pk.kda_decode(**last, state=state[-1:], **options)

    def check() -> None:
        out, _ = reference.kda(
            **_last_head(last, slice(None)), initial_state=array(state[-1:, -1:]), **options
        )
        require_close("out", ours()[:, singles:, -1:], out, torch.bfloat16)

    least = 2 * state.nbytes + 5 * tensors["q"].nbytes
    return Setup(ours, check, {"two calls of ours": lambda: apart}, [least])


def _row(
    shape: tuple[int, int, int], remark: str, device: str = "cuda", **options: Any
) -> Workload:
    name = f"kda {'×'.join(map(str, shape))}, {remark}"
    return Workload(name, device, partial(_setup, shape, **options))


WORKLOADS = [
    *(
        _row(shape, remark, shift=shift, peers=True)
        for shape in ((1, 8192, 96), (4, 4096, 16), (1, 32768, 16))
        for remark, shift in (("strong", 0), ("weak", -8))
    ),
    _row((1, 8192, 96), "softplus", gate="softplus"),
    _row((1, 131072, 2), "weak", shift=-8),
    _row((3, 4099, 24), "strong"),
    _row((1, 32768, 16), "packed in 40", sequences=40),
    _row((4, 4096, 32), "heads of 64", size=64),
    _row((4, 4096, 16), "float32", dtype=torch.float32),
    *(
        _row((4, 4096, 16), f"weak, {remark}", shift=-8, edit=edit)
        for remark, edit in (
            ("similar keys", partial(_make_keys_alike, slice(None))),
            ("similar keys in one head", partial(_make_keys_alike, slice(-1, None))),
            ("a row padded with one token", _pad_a_row),
        )
    ),
    _row((1, 8192, 16), "packed alone", empty_sequences=0),
    _row((1, 8192, 16), "packed with 511 empty sequences", empty_sequences=511),
    *(
        _row(shape, "one softplus gate for each of 32 value heads", gate="softplus", group=2)
        for shape in ((2, 4096, 16), (1, 32768, 16))
    ),
    Workload("kda_decode 300×1×8 and 1×4096×8, packed", "cuda", partial(_serving, 300, 4096, 8)),
    Workload("kda_decode 64×1×32", "cuda", partial(_decode, 64, 32)),
    _row((1, 2048, 8), "strong", "cpu", dtype=torch.float32, peers=True),
    _row((1, 2048, 8), "weak", "cpu", dtype=torch.float32, shift=-8),
]
