"""Compiling an adapter, with Paddle's as the example."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle
import pytest

from helpers.common import run_python
from polykern._adapters import SOURCES
from polykern.paddle._adapter import ADAPTER

SCRIPT = """
import paddle, polykern as pk
x = paddle.ones([1, 3, 2, 4])
print("eager", pk.rope(x).shape == x.shape)
def rotate(x):
    return pk.rope(x)
print("static", bool((paddle.jit.to_static(rotate, full_graph=True)(x) == rotate(x)).all()))
"""


@pytest.fixture(autouse=True)
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)


def run(folder, *arguments, **env):
    env = {"POLYKERN_CACHE_DIR": str(folder / "my cache")} | env
    return run_python(*(arguments or [folder / "script.py"]), env=env, check=False)


def test_ranks_that_start_at_once_compile_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run(tmp_path), range(3)))
    assert all("static True" in each.stdout for each in runs)
    assert sum("polykern: compiling" in each.stderr for each in runs) == 1


def test_without_a_compiler_eager_calls_work_and_graphs_give_the_remedy(tmp_path):
    result = run(tmp_path, CXX="no-such-compiler")
    assert result.stdout.split() == ["eager", "True"]
    assert "no-such-compiler was not found. Install g++" in result.stderr.replace("\n", "")
    assert "build-native" in result.stderr

    imported = run(tmp_path, "-c", "import polykern.paddle", CXX="no-such-compiler")
    assert imported.returncode == 0 and "Install g++" in imported.stderr


def test_a_compiler_that_fails_leaves_no_library(tmp_path):
    result = run(
        tmp_path, "-m", "polykern", "build-native", CXX=f"{sys.executable} -c 'exit(\"oops\")'"
    )
    assert result.returncode == 1 and "oops" in result.stderr and "Traceback" not in result.stderr
    assert [path.suffix for path in (tmp_path / "my cache").iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "my cache").write_text("a file")
    assert "Set POLYKERN_CACHE_DIR" in run(tmp_path, "-m", "polykern", "build-native").stderr


def test_a_library_built_ahead_serves_a_machine_without_a_compiler(tmp_path):
    built = run_python("-m", "polykern", "build-native", "--framework=paddle").stdout.strip()
    assert built == str(ADAPTER.path)
    (tmp_path / "my cache").mkdir()
    shutil.copy(built, tmp_path / "my cache")
    assert "static True" in run(tmp_path, CXX="no-such-compiler").stdout


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_it_asks_for_the_stream_by_the_name_that_a_gpu_build_declares(tmp_path):
    (tmp_path / "cuda_runtime.h").write_text("typedef struct CUstream_st* cudaStream_t;")
    (tmp_path / "use.cpp").write_text(
        '#include "paddle/phi/common/scalar.h"\n'  # With the macro, it would need all of CUDA.
        '#include "paddle/phi/common/int_array.h"\n'
        '#include "paddle/phi/common/place.h"\n'
        "#define PADDLE_WITH_CUDA\n"
        '#include "paddle/phi/api/include/tensor.h"\n'
        "void* use(const paddle::Tensor& x) { return x.stream(); }"
    )
    headers = [f"-I{tmp_path}", f"-I{Path(paddle.__file__).parent}/include"]
    output_of(
        "c++",
        "-std=c++17",
        *headers,
        "-c",
        tmp_path / "use.cpp",
        "-o",
        tmp_path / "use.o",
    )
    (declared,) = (x for x in output_of("nm", "-u", tmp_path / "use.o").split() if "6stream" in x)
    assert declared in output_of("nm", "-Du", ADAPTER.build()).split()


def test_a_call_hands_its_device_and_stream_to_the_core(tmp_path):
    headers = [SOURCES, SOURCES.parent / "include", SOURCES.parent / "include/polykern/external"]
    source = Path(__file__).with_name("stand_in_core.cpp")
    output_of("c++", "-std=c++17", *(f"-I{x}" for x in headers), source, "-o", tmp_path / "call")
    assert output_of(tmp_path / "call") == "twice on 2:3, stream 77, 64 bytes, scale inf\n"
