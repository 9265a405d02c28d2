"""A training step in each mode. It takes a batch of tokens, and returns the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.frameworks import Framework

Step = Callable[[NDArray[np.int64]], float]


def eager_step(framework: Framework, model: Any, rate: float, forward: Any = None) -> Step:
    optimiser = framework.adam(model.parameters(), rate)
    forward = model if forward is None else forward

    def step(tokens: NDArray[np.int64]) -> float:
        loss = forward(framework.tensor(tokens[:, :-1]), framework.tensor(tokens[:, 1:]))
        loss.backward()
        framework.update(optimiser)
        return float(loss.item())

    return step


def graph_step(framework: Framework, model: Any, rate: float) -> Step:
    if framework.name == "oneflow":
        return _oneflow_graph_step(framework, model, rate)
    if framework.name == "paddle":
        forward = framework.library.jit.to_static(model.forward, full_graph=True)
    else:
        forward = framework.library.compile(model, fullgraph=True)
    return eager_step(framework, model, rate, forward)


def _oneflow_graph_step(framework: Framework, model: Any, rate: float) -> Step:
    """Every rank has the weights, and takes its share of the batch."""
    flow = framework.library
    everyone, whole = flow.env.all_device_placement(framework.device), flow.sbp.broadcast
    model.to_global(everyone, whole)
    Graph: Any = flow.nn.Graph

    class Training(Graph):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.add_optimizer(framework.adam(model.parameters(), rate))

        def build(self, tokens: Any) -> Any:
            loss = self.model(tokens[:, :-1], tokens[:, 1:])
            loss.backward()
            return loss

    graph = Training()

    def step(tokens: NDArray[np.int64]) -> float:
        batch = flow.tensor(tokens, placement=everyone, sbp=whole)
        return float(graph(batch.to_global(sbp=flow.sbp.split(0))).numpy())

    return step
