"""A character model with KDA layers learns real text as it does on the plain formula."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import polykern as pk

HEADS, SIZE, LENGTH, STEPS = 2, 32, 48, 80
WIDTH = HEADS * SIZE


def fused(q, k, v, g, beta, A_log, dt_bias):
    options = {"l2norm": True, "gate": "softplus", "beta_sigmoid": True}
    return pk.kda(q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, **options).out


def plain(q, k, v, g, beta, A_log, dt_bias):
    q, k = (x.float() / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay = (-A_log.exp() * functional.softplus(g + dt_bias)).exp()
    writes = k * beta.float().sigmoid()[..., None]
    state, outputs = 0, []
    for q_t, k_t, w_t, decay_t, v_t in zip(
        *(x[..., None].unbind(1) for x in (q, k, writes, decay)),
        v[..., None, :].unbind(1),
        strict=True,
    ):
        state = state * decay_t
        state = state + w_t * (v_t - (k_t * state).sum(-2, keepdim=True))
        outputs.append((q_t * state).sum(-2))
    return (torch.stack(outputs, 1) * SIZE**-0.5).to(v.dtype)


class Block(nn.Module):
    def __init__(self, kda):
        super().__init__()
        self.kda = kda
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH + HEADS))
        self.A_log = nn.Parameter(torch.linspace(-1, 2.5, HEADS)[:, None])
        self.dt_bias = nn.Parameter(torch.linspace(-4, 1, SIZE).repeat(HEADS, 1))
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        *heads, beta = self.project(x).split(WIDTH, -1)
        heads = [part.unflatten(-1, (HEADS, SIZE)) for part in heads]
        x = x + self.kda(*heads, beta, self.A_log, self.dt_bias).flatten(2) * SIZE**0.5
        return x + self.mix(x)


def losses(kda, device):
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    model = nn.Sequential(
        nn.Embedding(256, WIDTH), Block(kda), Block(kda), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
    ).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    history = []
    for starts in torch.randint(len(text) - LENGTH - 1, (STEPS, 8, 1)):
        window = text[(starts + torch.arange(LENGTH + 1)).to(device)]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = functional.cross_entropy(model(window[:, :-1]).mT, window[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(loss.item())
    return torch.tensor(history)


def test_the_loss_follows_the_plain_formula(device):
    ours, expected = losses(fused, device), losses(plain, device)
    print(f"loss {ours[0]:.2f} to {ours[-10:].mean():.2f}, gap {(ours - expected).abs().max():.1e}")
    assert ours[-10:].mean() < 0.5 * ours[0]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0.02 if device == "cuda" else 1e-3)
