"""Compiling an adapter, with Paddle's as the example."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.common import run_python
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
