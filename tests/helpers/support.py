"""Which kernel takes which case. Anything not listed as declined must run."""

import math

import polykern as pk

GPU_KERNELS = {
    "wkv": ["gpu_scan"],
    "rope": ["gpu_vector", "gpu_strided"],
    "moe_dispatch": ["gpu_rows"],
    "moe_permute": ["gpu_rows"],
    "moe_combine": ["gpu_rows"],
    "batch_norm": ["gpu_two_pass"],
    "multiclass_nms": ["gpu_select"],
    "kda": ["gpu_recurrent", "gpu_tensor_cores", "gpu_portable"],
    "kda_decode": ["gpu_recurrent", "gpu_tensor_cores", "gpu_portable"],
}

# By kernel, the beginnings of the names of the cases that it declines.
DECLINED = {
    "gpu_vector": ("rope-partial and odd", "rope-head of 2,"),
    "gpu_tensor_cores": ("kda-odd heads", "kda_decode-odd heads"),
}
HALVES_ONLY = ("gpu_tensor_cores",)
# These have no backward pass, so they can't be forced on a case with gradients.
FORWARD_ONLY = ("gpu_recurrent",)


def has_short_sequences(case):
    arguments = case.build(case.generator("inputs"))
    q, offsets = arguments["q"], arguments.get("cu_seqlens")
    return math.prod(q.shape[:-2]) <= 16 * (len(q) if offsets is None else len(offsets) - 1)


def kernels_for(case, device, dtype="float32"):
    """Those that must take the case, fastest first."""
    if device == "cpu":
        return [f"cpu_{isa}" for isa in pk._native.info().isas]
    return [
        kernel
        for kernel in GPU_KERNELS[case.family.name]
        if not str(case).startswith(DECLINED.get(kernel, ()))
        and (kernel not in HALVES_ONLY or dtype != "float32")
        and (kernel != "gpu_recurrent" or has_short_sequences(case))
    ]
