import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import polykern as pk
from helpers.common import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_rwkv.py"
SMALL = ["--device=cpu", "--width=32", "--context=80", "--batch=4", "--sample=20"]

IN_ONEFLOW = """
import sys, numpy as np, oneflow as flow, polykern.oneflow
inputs = [flow.tensor(x, requires_grad=True) for x in np.load(sys.argv[1]).values()]
y = flow._C.wkv(*inputs[2].shape, *inputs)
(y * y - flow.tanh(y)).sum().backward()
np.savez(sys.argv[2], y.numpy(), *[x.grad.numpy() for x in inputs])
"""


@pytest.mark.parametrize("length", [1, 200])
def test_oneflows_built_in_wkv_agrees_with_torch(length, oneflow_python, tmp_path):
    torch.manual_seed(0)
    shapes = [(48,), (48,), (3, length, 48), (3, length, 48)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    np.savez(tmp_path / "in.npz", *[x.detach() for x in inputs])
    run_python("-c", IN_ONEFLOW, tmp_path / "in.npz", tmp_path / "out.npz", python=oneflow_python)

    y = pk.wkv(*inputs).y
    grads = torch.autograd.grad((y * y - y.tanh()).sum(), inputs)
    assert all(grad.any() for grad in grads) == (length > 1)
    for got, expected in zip(
        np.load(tmp_path / "out.npz").values(), (y.detach(), *grads), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def loss_curve(framework, folder, python=sys.executable):
    losses = folder / f"{framework}.txt"
    # The default text depends on Python's version, and OneFlow has a Python of its own.
    (folder / "text").write_text(topics["assignment"], encoding="utf-8")
    options = [
        f"--text={folder / 'text'}",
        f"--framework={framework}",
        "--steps=60",
        f"--losses={losses}",
    ]
    assert "x faster" in run_python(EXAMPLE, *SMALL, *options, python=python).stdout
    return np.loadtxt(losses)


@pytest.fixture(scope="module")
def torch_curve(tmp_path_factory):
    return loss_curve("torch", tmp_path_factory.mktemp("example"))


def test_the_example_learns(torch_curve):
    assert torch_curve[-10:].mean() < 0.7 * torch_curve[0]


def test_paddle_follows_torchs_loss_curve(torch_curve, tmp_path):
    np.testing.assert_allclose(loss_curve("paddle", tmp_path), torch_curve, atol=1e-4)


def test_oneflow_follows_torchs_loss_curve(torch_curve, tmp_path, oneflow_python):
    np.testing.assert_allclose(
        loss_curve("oneflow", tmp_path, oneflow_python), torch_curve, atol=1e-4
    )


@pytest.mark.parametrize("first", ["torch", "paddle"])
def test_torch_and_paddle_in_one_process(first):
    script = f"""
import {first}, paddle, torch, numpy as np, polykern as pk
x = np.random.default_rng(0).normal(size=(4, 300, 4, 64)).astype(np.float32)
assert np.array_equal(pk.rope(torch.tensor(x)).numpy(), pk.rope(paddle.to_tensor(x)).numpy())
try:
    pk.rope(torch.tensor(x), paddle.to_tensor(x))
except TypeError as error:
    print(error)
"""
    assert "k must be a torch tensor like q, got paddle.Tensor" in run_python("-c", script).stdout
