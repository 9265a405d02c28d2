import threading

import pytest
import torch

import polykern as pk
from helpers.common import run_python, run_script


def test_explain_checks_but_writes_nothing(device):
    q = torch.randn(1, 4, 2, 8, device=device)
    before = q.clone()
    kernel, declined = pk.explain(pk.rope, q, inplace=True)
    assert kernel not in declined
    assert torch.equal(q, before)
    with pytest.raises(ValueError, match="rotary_dim"):
        pk.explain(pk.rope, q, rotary_dim=3)
    with pytest.raises(ValueError, match="explain: fn must call a polykern operator"):
        pk.explain(torch.relu, q)


def test_explain_says_why_a_faster_gpu_kernel_declines(gpu):
    q = torch.randn(1, 4, 2, 8, 2, device=gpu)[..., 0]
    kernel, declined = pk.explain(pk.rope, q)
    assert kernel == "gpu_strided"
    assert list(declined) == ["gpu_vector"]
    assert "contiguous channels" in declined["gpu_vector"]
    with pk.use_kernel("gpu_vector"), pytest.raises(ValueError, match="gpu_vector declines"):
        pk.rope(q)


def test_use_kernel_holds_for_its_block_and_thread_only():
    q = torch.randn(1, 4, 2, 8)
    default, elsewhere = pk.explain(pk.rope, q).kernel, []
    with pk.use_kernel("cpu_baseline"):
        assert pk.explain(pk.rope, q).kernel == "cpu_baseline"
        thread = threading.Thread(target=lambda: elsewhere.append(pk.explain(pk.rope, q).kernel))
        thread.start()
        thread.join()
    assert elsewhere == [default] == [pk.explain(pk.rope, q).kernel]


def test_the_backward_pass_keeps_the_forced_kernel():
    q = torch.randn(2, 50, 4, 64, requires_grad=True)
    with pk.use_kernel("cpu_baseline"):
        y = pk.rope(q)
        (inside,) = torch.autograd.grad(y, q, q.detach(), retain_graph=True)
    with pk.use_kernel("no such kernel"):
        assert torch.equal(torch.autograd.grad(y, q, q.detach())[0], inside)


def test_an_unknown_kernel_raises_and_lists_the_known_ones(device):
    with (
        pk.use_kernel("fastest"),
        pytest.raises(ValueError, match=r"rope: kernel must be one of .pu_.*got fastest"),
    ):
        pk.rope(torch.randn(1, 4, 2, 8, device=device))


def test_the_isa_can_be_capped(cpu):
    script = """
        import numpy as np, polykern as pk
        kernel, declined = pk.explain(pk.rope, np.ones((1, 1, 2), np.float32))
        print(kernel, all("POLYKERN_ISA" in why or "lacks" in why for why in declined.values()))
    """
    assert run_script(script, {"POLYKERN_ISA": "baseline"}) == "cpu_baseline True"
    run = run_python("-m", "polykern", "info", env={"POLYKERN_ISA": "sse9"}, check=False)
    assert run.returncode != 0
    assert "POLYKERN_ISA must be baseline, avx2, avx512 or amx, got sse9" in run.stderr
