"""Saves the model for Paddle's predictor, with its caches inside it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle


class Decoder(paddle.nn.Layer):
    """Takes any number of new tokens of one sequence, and gives the scores of the next."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.caches = model, model.new_caches(1, length)
        for index, cache in enumerate(self.caches):
            for name, tensor in cache.items():
                self.register_buffer(f"cache_{index}_{name}", tensor)

    def forward(self, tokens: Any) -> Any:
        return self.model.next_scores(tokens, self.caches)


def export(model: Any, folder: Path, length: int) -> None:
    tokens = paddle.static.InputSpec([1, None], "int64", "tokens")
    paddle.jit.save(Decoder(model, length), str(folder / "model"), [tokens])
