"""Where the CPU has AMX, every other test uses it. Elsewhere a model stands in for it."""

import os
import subprocess
from pathlib import Path

import pytest

from helpers.common import run_python, run_script
from helpers.hardware import has_amx, has_vnni

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def with_amx(tmp_path_factory):
    """The environment of a process that has AMX."""
    if has_amx():
        return {}
    if not has_vnni():
        pytest.skip("the model of AMX needs AVX-512 VNNI")
    model = tmp_path_factory.mktemp("amx") / "model.so"
    flags = ["-std=c++20", "-O3", "-mavx512f", "-shared", "-fPIC"]
    subprocess.run([os.getenv("CXX", "c++"), *flags, HERE / "model.cpp", "-o", model], check=True)
    return {"LD_PRELOAD": str(model)}


def test_the_kernels_are_right_on_the_model(cpu, with_amx):
    if not with_amx:
        pytest.skip("this CPU has AMX")
    run_python("-m", "pytest", "-q", HERE / "modelled_cases.py", env=with_amx)


def test_a_lower_ceiling_rules_amx_out(cpu, with_amx):
    script = """
        import numpy as np, polykern as pk
        kernel, declined = pk.explain(pk.int8_matmul, *np.ones((2, 8, 8), np.int8))
        print(kernel, declined["cpu_amx"])
    """
    found = run_script(script, with_amx | {"POLYKERN_ISA": "avx512"})
    assert found == "cpu_vnni POLYKERN_ISA rules it out"
