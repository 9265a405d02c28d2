import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import polykern as pk
from helpers.common import run_python
from polykern._check import report
from polykern._check.cases import CASES
from polykern._check.compare import misses, relative_error
from polykern._check.drivers import TorchDriver

ROOT = Path(__file__).parents[2]


def test_info():
    lines = dict(
        re.split(r"\s{2,}", line, maxsplit=1)
        for line in run_python("-m", "polykern", "info").stdout.splitlines()
    )
    assert lines["polykern"] == pk.__version__
    assert lines["back ends"].startswith("cpu")
    assert lines["torch"].startswith("2.")
    assert "GPUs" in lines or "GPU 0" in lines


def test_check_covers_every_operator_in_every_installed_framework():
    table = run_python("-m", "polykern", "check").stdout
    for library in ("numpy", "torch", "paddle"):
        for family in {case.family.name for case in CASES}:
            assert re.search(rf"^{library} +cpu +{family} +float32 .* ok$", table, re.MULTILINE)


def test_check_in_oneflow(oneflow_python):
    table = run_python("-m", "polykern", "check", python=oneflow_python).stdout
    assert re.search(r"^oneflow +cpu +wkv +float32 .* ok$", table, re.MULTILINE)


def test_check_reports_a_wrong_result(monkeypatch, capsys):
    rope = pk.rope
    monkeypatch.setattr(pk, "rope", lambda *xs, **options: rope(*(x * 1.01 for x in xs), **options))
    assert not report.check_library("numpy")
    assert re.search(r"rope +float32 +1\.0e-02 .* MISS", capsys.readouterr().out)


def test_check_exits_non_zero_on_a_miss(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from polykern._check.compare import TOLERANCES\nTOLERANCES['float32'] = 1e-12\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    run = run_python(
        "-m", "polykern", "check", "--framework=numpy", env={"PYTHONPATH": path}, check=False
    )
    assert run.returncode == 1
    assert "MISS" in run.stdout


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("core/src/runtime/text.h", "#include <torch/extension.h>"),
        ("python/polykern/ops/rope.py", "from paddle import nn"),
        ("python/polykern/torch/_shim.py", "WKV_IS_SPECIAL = True"),
    ],
)
def test_the_layering_check_catches_a_breach(tmp_path, path, line):
    for folder in ("core", "python"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    run_python(ROOT / "ci" / "check_layering.py", tmp_path)
    with (tmp_path / path).open("a") as source:
        source.write(f"{line}\n")
    assert path in run_python(ROOT / "ci" / "check_layering.py", tmp_path, check=False).stdout


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_docs_run_and_their_links_lead_somewhere(page):
    text, scope = page.read_text(encoding="utf-8"), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, scope)
    for link in re.findall(r"\]\(([\w/.-]+\.(?:md|svg))", text):
        assert (page.parent / link).exists(), link


def test_check_fails_when_a_framework_sees_a_gpu_that_we_cannot_use(monkeypatch, capsys):
    monkeypatch.setattr(report, "CASES", [])
    monkeypatch.setattr(TorchDriver, "has_gpu", lambda _: True)
    info = SimpleNamespace(gpus=[], no_gpu_reason="the driver is too old")
    monkeypatch.setattr(pk._native, "info", lambda: info)
    assert not report.check_library("torch")
    assert "sees a GPU that polykern can't use: the driver is too old" in capsys.readouterr().out


def test_nan_on_either_side_is_a_miss():
    ones, nans = np.ones(3), np.full(3, np.nan)
    errors = {"got": relative_error(nans, ones), "expected": relative_error(ones, nans)}
    assert set(misses(errors | {"nan": np.nan}, "float32")) == {"got", "expected", "nan"}
