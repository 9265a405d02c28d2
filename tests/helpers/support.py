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
    "attention": ["gpu_split", "gpu_hopper", "gpu_portable"],
    "attention_decode": ["gpu_split", "gpu_hopper", "gpu_portable"],
}

# By kernel, the beginnings of the names of the cases that it declines.
DECLINED = {
    "gpu_vector": ("rope-partial and odd", "rope-head of 2,"),
    "gpu_tensor_cores": ("kda-odd heads", "kda_decode-odd heads"),
}
HALVES_ONLY = ("gpu_tensor_cores", "gpu_hopper")
# These have no backward pass, so they can't be forced on a case with gradients.
FORWARD_ONLY = ("gpu_recurrent", "gpu_split")


def has_short_sequences(arguments):
    q, offsets = arguments["q"], arguments.get("cu_seqlens")
    return math.prod(q.shape[:-2]) <= 16 * (len(q) if offsets is None else len(offsets) - 1)


def has_few_queries(arguments):
    q, k = arguments["q"], arguments.get("k_cache", arguments.get("k"))
    return "cu_seqlens_q" not in arguments and q.shape[1] * q.shape[2] <= 64 * k.shape[2]


def suits_hopper(arguments):
    tensors = [
        arguments[name] for name in ("q", "k", "v", "k_cache", "v_cache") if name in arguments
    ]
    return (
        pk._native.info().gpus[0].architecture == "sm_90"
        and not {"mask", "alibi_slopes", "softcap", "dropout", "block_table"} & set(arguments)
        and all(x.size and x.shape[-1] % 8 == 0 and x.shape[-1] <= 128 for x in tensors)
    )


CONDITIONS = {
    "gpu_recurrent": has_short_sequences,
    "gpu_split": has_few_queries,
    "gpu_hopper": suits_hopper,
}


def kernels_for(case, device, dtype="float32"):
    """Those that must take the case, fastest first."""
    if device == "cpu":
        return [f"cpu_{isa}" for isa in pk._native.info().isas]
    return [
        kernel
        for kernel in GPU_KERNELS[case.family.name]
        if not str(case).startswith(DECLINED.get(kernel, ()))
        and (kernel not in HALVES_ONLY or dtype != "float32")
        and (kernel not in CONDITIONS or CONDITIONS[kernel](case.build(case.generator("inputs"))))
    ]
