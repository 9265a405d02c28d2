import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from helpers.common import oneflow_launcher, run_python

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["--device=cpu", "--width=32", "--layers=3", "--context=40", "--batch=4", "--sample=30"]
# Rounding grows at a higher rate, or tips a choice of experts, even between two runs of torch.
SMALL += ["--learning-rate=1e-3", "--top-k=4"]


def train(folder, *options, python=sys.executable, launcher=()):
    """Returns the losses, and all that it printed."""
    # The default text depends on Python's version, and OneFlow has a Python of its own.
    (folder / "text").write_text(topics["assignment"], encoding="utf-8")
    files = [f"--text={folder / 'text'}", f"--losses={folder / 'losses'}", "--steps=50"]
    run = run_python(
        *launcher, EXAMPLES / "train_hybrid.py", *SMALL, *files, *options, python=python
    )
    return np.loadtxt(folder / "losses"), run.stdout


@pytest.fixture(scope="module")
def in_torch(tmp_path_factory):
    losses, printed = train(tmp_path_factory.mktemp("hybrid"))
    assert losses[-10:].mean() < 0.85 * losses[0] and printed.count("Gates of KDA layer") == 2
    return losses, printed.rstrip("\n")[-70:]


def test_compiled_torch_follows_eager_torch(in_torch, tmp_path):
    np.testing.assert_allclose(train(tmp_path, "--graph")[0], in_torch[0], atol=2e-5)


@pytest.mark.parametrize("mode", [[], ["--graph"]], ids=["eager", "static"])
def test_paddle_follows_torch_and_serves_the_same_text(mode, in_torch, tmp_path):
    losses, printed = train(tmp_path, "--framework=paddle", *mode)
    np.testing.assert_allclose(losses, in_torch[0], atol=2e-5)
    assert printed.count(in_torch[1]) == 2


@pytest.mark.parametrize("ranks", [0, 2], ids=["eager", "a graph on two ranks"])
def test_oneflow_follows_torch(ranks, in_torch, tmp_path, oneflow_python):
    launcher, mode = (oneflow_launcher(ranks), ["--graph"]) if ranks else ((), [])
    options = ["--framework=oneflow", *mode]
    losses, printed = train(tmp_path, *options, python=oneflow_python, launcher=launcher)
    np.testing.assert_allclose(losses, in_torch[0], atol=2e-5)
    assert in_torch[1] in printed


def test_generating_from_the_caches_equals_one_pass(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from common.frameworks import Framework
    from hybrid.model import build_model

    model = build_model(Framework("torch"), symbols=11, width=32, layers=4, seed=0)
    tokens, caches = torch.randint(11, (2, 30)), model.new_caches(2, 30)
    with torch.no_grad():
        steps = [model.hidden(part, caches) for part in tokens.split([10] + [1] * 20, dim=1)]
        torch.testing.assert_close(torch.cat(steps, 1), model.hidden(tokens))
