import os
from pathlib import Path

import polykern as pk


def is_hopper():
    """A Hopper that stands in for a smaller card runs a build without its own kernels."""
    return pk._native.info().gpus[0].architecture == "sm_90" and not os.getenv("POLYKERN_SHARED_KB")


def is_nvidia():
    return "cuda" in pk._native.info().back_ends


def has_vnni():
    return "avx512" in pk._native.info().isas and "avx512_vnni" in Path("/proc/cpuinfo").read_text()


def has_amx():
    return "amx" in pk._native.info().isas
