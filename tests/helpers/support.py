"""Which kernel takes which case. Anything not listed as declined must run."""

import math
from pathlib import Path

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
    **{f"{way}quantize{of}": ["gpu_rows"] for way in ("", "de") for of in ("", "_weight")},
    "int8_matmul": ["gpu_hopper", "gpu_ampere", "gpu_portable"],
    "a8w8_linear": ["gpu_hopper", "gpu_ampere", "gpu_portable"],
    "weight_only_linear": ["gpu_hopper", "gpu_portable"],
    "matmul": ["gpu_hopper", "gpu_portable"],
}
IN_INTEGERS = ("int8_matmul", "a8w8_linear")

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


def has_plain_heads(arguments):
    tensors = [
        arguments[name] for name in ("q", "k", "v", "k_cache", "v_cache") if name in arguments
    ]
    options = {"mask", "alibi_slopes", "softcap", "dropout", "block_table"} & set(arguments)
    return not options and all(
        x.size and x.shape[-1] % 8 == 0 and x.shape[-1] <= 128 for x in tensors
    )


def fills_large_tiles(family, arguments):
    left, right = (
        arguments[name] for name in (("a", "b") if "a" in arguments else ("x", "qweight"))
    )
    few = 64 if family in IN_INTEGERS else 16 if family == "weight_only_linear" else 0
    return left.size and right.size and math.prod(left.shape[:-1]) > few


def takes(kernel, case, dtype):
    family, arguments = case.family.name, case.build(case.generator("inputs"))
    if str(case).startswith(DECLINED.get(kernel, ())):
        return False
    if kernel in HALVES_ONLY and dtype == "float32" and family not in IN_INTEGERS:
        return False
    if kernel == "gpu_hopper" and pk._native.info().gpus[0].architecture != "sm_90":
        return False
    if kernel == "gpu_ampere" and "cuda" not in pk._native.info().back_ends:
        return False
    if kernel in ("gpu_hopper", "gpu_ampere"):
        return (
            has_plain_heads(arguments) if "q" in arguments else fills_large_tiles(family, arguments)
        )
    conditions = {"gpu_recurrent": has_short_sequences, "gpu_split": has_few_queries}
    return kernel not in conditions or conditions[kernel](arguments)


def kernels_for(case, device, dtype="float32"):
    """Those that must take the case, fastest first."""
    if device != "cpu":
        return [kernel for kernel in GPU_KERNELS[case.family.name] if takes(kernel, case, dtype)]
    isas = pk._native.info().isas
    vnni = (
        case.family.name in IN_INTEGERS
        and "avx512" in isas
        and "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    )
    return [f"cpu_{isa}" for isa in ["vnni"] * vnni + list(isas)]
