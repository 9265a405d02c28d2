import math

from hypothesis import strategies as st

import polykern as pk
from helpers.strategies import (
    cases_of,
    few,
    flag,
    grouped_heads,
    length,
    sequences,
    width,
)
from polykern.ops.kda import cases


def gpu_kernels(case, arguments, dtype):
    q, packing = arguments["q"], arguments.get("cu_seqlens")
    short = math.prod(q.shape[:-2]) <= 16 * (len(q) if packing is None else len(packing) - 1)
    mixed = q.shape[-3] > 16 and bool({"cu_seqlens", "valid", "draft_indices"} & set(arguments))
    aligned_halves = dtype != "float32" and not case.name.startswith("odd heads")
    fits = q.shape[-1] <= 128 or "hip" not in pk._native.info().back_ends
    chunked = ["gpu_tensor_cores"] * (aligned_halves and fits) + ["gpu_portable"]
    choosing = ["gpu_mixed"] * mixed + ["gpu_recurrent"] * short
    return choosing + chunked * ("draft_indices" not in arguments)


def kda_options(draw):
    return {
        "heads": grouped_heads(draw),
        "sizes": (draw(width), draw(width)),
        "gate": draw(st.sampled_from(["log", "softplus", "sigmoid"])),
        "gate_shift": draw(st.sampled_from([-2.0, -8.0, 3.0])),
        "per_head": draw(flag),
    }


@cases_of(cases.KDA)
def _(draw):
    tokens, options = sequences(draw)
    return cases.inputs(*tokens, state=draw(flag), **options, **kda_options(draw))


@cases_of(cases.DECODE)
def _(draw):
    rows = draw(few)
    indices = draw(st.permutations([-1, -1, 0, 1, 2, 3]))[:rows]
    return cases.inputs(rows, draw(length), edits=[cases._pool(4, indices)], **kda_options(draw))
