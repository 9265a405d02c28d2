import torch

import polykern as pk


def test_on_the_cpu_a_lone_channel_gets_no_gradient_however_small_eps_is():
    torch.manual_seed(0)
    x = torch.randn(50, 1, requires_grad=True)
    pk.layer_norm(x, torch.tensor([0.7]), eps=1e-12).backward(torch.randn(50, 1))
    assert not x.grad.any()
