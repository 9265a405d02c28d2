"""RWKV-4, once for all three frameworks. Its weights start from NumPy, the same in each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from common.frameworks import Framework, Tensor

Wkv = Callable[..., tuple[Tensor, Any]]


class LayerState(NamedTuple):
    """All that a layer remembers: its two last inputs, and wkv's state."""

    time_input: Tensor = None
    channel_input: Tensor = None
    wkv: Tensor = None


class Model:
    def __init__(
        self, framework: Framework, wkv: Wkv, symbols: int, width: int, layers: int, seed: int
    ) -> None:
        self.framework, self.wkv, self.width = framework, wkv, width
        random = np.random.default_rng(seed)
        ramp = np.linspace(0, 1, width)

        def matrix(rows: int, columns: int, gain: float = 1.0) -> Any:
            return random.normal(0, gain / np.sqrt(rows), (rows, columns))

        def weights(**arrays: Any) -> dict[str, Tensor]:
            return {name: framework.parameter(x.astype(np.float32)) for name, x in arrays.items()}

        def norm(name: str) -> dict[str, Any]:
            return {f"{name}_scale": np.ones(width), f"{name}_shift": np.zeros(width)}

        self.ends = weights(
            embedding=matrix(symbols, width),
            head=matrix(width, symbols, 0.5),
            **norm("in"),
            **norm("out"),
        )
        self.layers = [
            weights(
                time_decay=-5 + 7 * ramp**0.7,
                time_first=np.log(0.3) + 0.5 * (np.arange(width) % 3 - 1),
                **{name: matrix(width, width) for name in ("key", "value", "gate", "channel_gate")},
                **{f"{name}_mix": ramp for name in ("key", "value", "gate", "channel_gate", "up")},
                output=matrix(width, width, 0.1),
                up=matrix(width, 4 * width),
                down=matrix(4 * width, width, 0.1),
                **norm("time"),
                **norm("channel"),
            )
            for _ in range(layers)
        ]

    def parameters(self) -> list[Tensor]:
        return [weight for group in (self.ends, *self.layers) for weight in group.values()]

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits, _ = self.forward(tokens)
        return self.framework.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def forward(
        self, tokens: Tensor, states: list[LayerState] | None = None
    ) -> tuple[Tensor, list[LayerState]]:
        functional = self.framework.functional
        x = self._norm(functional.embedding(tokens, self.ends["embedding"]), self.ends, "in")
        new_states = []
        for layer, state in zip(
            self.layers, states or [LayerState()] * len(self.layers), strict=True
        ):
            time_input = self._norm(x, layer, "time")
            project = self._projector(time_input, state.time_input, layer)
            y, wkv_state = self.wkv(
                layer["time_decay"],
                layer["time_first"],
                project("key"),
                project("value"),
                state.wkv,
            )
            x = x + (functional.sigmoid(project("gate")) * y) @ layer["output"]

            channel_input = self._norm(x, layer, "channel")
            project = self._projector(channel_input, state.channel_input, layer)
            hidden = functional.relu(project("up"))
            x = x + functional.sigmoid(project("channel_gate")) * (
                (hidden * hidden) @ layer["down"]
            )
            new_states.append(LayerState(time_input[:, -1:], channel_input[:, -1:], wkv_state))
        return self._norm(x, self.ends, "out") @ self.ends["head"], new_states

    def _norm(self, x: Tensor, weights: dict[str, Tensor], name: str) -> Tensor:
        scale, shift = weights[f"{name}_scale"], weights[f"{name}_shift"]
        return self.framework.functional.layer_norm(x, (self.width,), scale, shift)

    def _projector(
        self, x: Tensor, before: Tensor | None, layer: dict[str, Tensor]
    ) -> Callable[[str], Tensor]:
        """Each projection reads its own blend of every token with the one before."""
        library = self.framework.library
        previous = library.zeros_like(x[:, :1]) if before is None else before
        if x.shape[1] > 1:
            previous = library.concat([previous, x[:, :-1]], 1)
        change = x - previous
        return lambda name: (previous + change * layer[f"{name}_mix"]) @ layer[name]


def plain_wkv(framework: Framework) -> Wkv:
    """wkv from an empty state in the framework's own operations, for comparison."""
    library = framework.library

    def weigh(past: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top = library.maximum(past, own)
        return (past - top).exp(), (own - top).exp(), top

    def wkv(decay: Tensor, first: Tensor, k: Tensor, v: Tensor, _: None) -> tuple[Tensor, None]:
        w, a, outputs = -decay.exp(), library.zeros_like(k[:, 0]), []
        b, p = a, a - 1e38
        for key, value in zip(k.unbind(1), v.unbind(1), strict=True):
            past, own, _top = weigh(p, first + key)
            outputs.append((past * a + own * value) / (past * b + own))
            past, own, p = weigh(p + w, key)
            a, b = past * a + own * value, past * b + own
        return library.stack(outputs, 1), None

    return wkv
