"""A small model in the style of Kimi Linear, once for all three frameworks."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

import polykern as pk
from common.frameworks import Framework, Tensor

Caches = list[dict[str, Tensor]]
HEAD_SIZE, EXPERTS = 32, 4


def build_model(
    framework: Framework, symbols: int, width: int, layers: int, seed: int, top_k: int = 2
) -> Any:
    """Every fourth layer and the last are attention. All but the first have experts."""
    own, nn = framework.library.nn, import_module(f"polykern.{framework.name}.nn")
    heads = max(width // HEAD_SIZE, 1)
    Module: Any = own.Module

    class Block(Module):
        def __init__(self, index: int) -> None:
            super().__init__()
            self.mixer_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
            if index % 4 == 3 or 0 < index == layers - 1:
                # The KDA layers tell positions apart, so this needs no RoPE.
                self.mixer = nn.Attention(width, heads, head_dim=HEAD_SIZE, rope_theta=None)
            else:
                self.mixer = nn.KimiDeltaAttention(width, head_dim=HEAD_SIZE, num_heads=heads)
            if index == 0:
                self.mlp = nn.GatedMLP(width, 3 * width)
            else:
                self.mlp = nn.MixtureOfExperts(
                    width, width, EXPERTS, top_k, scoring="sigmoid", num_shared_experts=1
                )

        def forward(self, x: Tensor, residual: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
            x, residual = self.mixer_norm(x, residual)
            x, residual = self.mlp_norm(self.mixer(x, cache=cache), residual)
            return self.mlp(x), residual

    class Hybrid(Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.norm = own.Embedding(symbols, width), nn.RMSNorm(width)
            self.blocks = own.ModuleList([Block(index) for index in range(layers)])

        def new_caches(self, rows: int, length: int) -> Caches:
            return [block.mixer.new_cache(rows, length) for block in self.blocks]

        def hidden(self, tokens: Tensor, caches: Caches | None = None) -> Tensor:
            x = self.embedding(tokens)
            residual = x * 0
            for index, block in enumerate(self.blocks):
                x, residual = block(x, residual, None if caches is None else caches[index])
            return self.norm(x, residual)[0]

        def next_scores(self, tokens: Tensor, caches: Caches | None) -> Tensor:
            return self.hidden(tokens, caches)[:, -1] @ self.embedding.weight.T

        def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
            return pk.linear_cross_entropy(self.hidden(tokens), self.embedding.weight, targets)

    model = framework.place(Hybrid())
    model.load_state_dict(_drawn_again(framework, model.state_dict(), seed))
    return model


def _drawn_again(framework: Framework, weights: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """The layers draw from the framework's generator. NumPy's gives all three the same."""
    random, drawn = np.random.default_rng(seed), dict(weights)
    for name, weight in sorted(weights.items()):
        shape = tuple(weight.shape)
        if name.endswith("A_log"):
            values = np.log(random.uniform(1, 16, shape))
        elif name.endswith("dt_bias"):
            values = random.uniform(np.log(0.001), np.log(0.1), shape)
        elif len(shape) > 1:
            values = random.normal(0, 0.3 if "conv1d" in name else 0.02, shape)
        else:
            continue
        drawn[name] = framework.tensor(values.astype(np.float32))
    return drawn
