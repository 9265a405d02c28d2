"""Which kernel takes which case. Anything not listed as declined must run."""

import polykern as pk

GPU_KERNELS = {
    "wkv": ["gpu_scan"],
    "rope": ["gpu_vector", "gpu_strided"],
    "moe_dispatch": ["gpu_rows"],
    "moe_permute": ["gpu_rows"],
    "moe_combine": ["gpu_rows"],
    "batch_norm": ["gpu_two_pass"],
    "multiclass_nms": ["gpu_select"],
}

# By kernel, the beginnings of the names of the cases that it declines.
DECLINED = {"gpu_vector": ("rope-partial and odd", "rope-head of 2,")}


def kernels_for(case, device):
    """Those that must take the case, fastest first."""
    if device == "cpu":
        return [f"cpu_{isa}" for isa in pk._native.info().isas]
    kernels = GPU_KERNELS[case.family.name]
    return [kernel for kernel in kernels if not str(case).startswith(DECLINED.get(kernel, ()))]
