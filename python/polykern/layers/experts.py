"""A mixture of experts, with the parameter names of transformers' models."""

from __future__ import annotations

from typing import Any

import numpy as np

from polykern._arguments import check_size, number_of
from polykern._operator import Tensor
from polykern.layers.base import Layer
from polykern.layers.rows import take_rows
from polykern.ops.glu import ACTIVATIONS, glu
from polykern.ops.moe import DispatchResult, moe_combine, moe_dispatch

_SCORINGS = ("softmax", "sigmoid")


class Router(Layer):
    """Gives each token's logits, in float32."""

    def __init__(self, hidden_size: int, num_experts: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = self._random_parameter(num_experts, hidden_size)
        if has_bias:
            self._add_buffer("e_score_correction_bias", np.zeros(num_experts))

    def forward(self, x: Tensor) -> Tensor:
        shim, dtype = self._shim, self._state_dtype(x)
        return shim.cast(shim.cast(x, dtype) @ shim.cast(self.weight, dtype).T, dtype)


class Experts(Layer):
    """Gated MLPs whose weights are stacked. No token is dropped."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, count: int, activation: str
    ) -> None:
        super().__init__()
        self.count, self.activation = count, activation
        self.gate_up_proj = self._random_parameter(count, 2 * intermediate_size, hidden_size)
        self.down_proj = self._random_parameter(count, hidden_size, intermediate_size)

    def forward(
        self, y: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor, experts: Tensor
    ) -> Tensor:
        """Takes the results of `moe_dispatch`."""
        routed = DispatchResult(y, weights, rows, offsets, experts)
        if self._shim.is_traced() or y.shape[0] == 0:
            return self._in_blocks(routed)
        return self._one_by_one(routed)

    def _apply_weights(self, y: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        hidden = glu(self._shim.times_transposed(y, gate_up), activation=self.activation)
        return self._shim.times_transposed(hidden, down)

    def _one_by_one(self, routed: DispatchResult) -> Tensor:
        """It waits for the routing."""
        library = self._shim.library
        counts = np.diff(self._shim.to_host(routed.offsets))
        groups = library.split(routed.y, counts[counts > 0].tolist(), 0)
        gate_up, down = self.gate_up_proj.unbind(0), self.down_proj.unbind(0)
        results = [
            self._apply_weights(group, gate_up[expert], down[expert])
            for group, expert in zip(groups, np.flatnonzero(counts), strict=True)
        ]
        return moe_combine(library.concat(results, 0), routed.weights, routed.rows)

    def _in_blocks(self, routed: DispatchResult) -> Tensor:
        """A graph's shapes can't follow the routing, so each expert's rows fill whole blocks.

        A block is a little longer than the mean load. So two for each expert hold any routing.
        """
        shim, y = self._shim, routed.y
        total, most = shim.sizes(y)[0], 2 * self.count
        size = total // self.count + 1
        blocks = (total + most - abs(total - most)) // 2  # The smaller, even if it is unknown.

        offsets = shim.cast(routed.offsets, "int64")
        needed = (offsets[1:] - offsets[:-1] + (size - 1)) // size
        ends = needed.cumsum(0)
        shifts = (ends - needed) * size - offsets[:-1]
        numbers = shim.arange(blocks, y)
        owners = shim.library.searchsorted(ends, numbers, right=True).clip(0, self.count - 1)
        sources = (numbers * size - shifts[owners]).unsqueeze(1) + shim.arange(size, y)
        padded = take_rows(shim, y, sources, sources < offsets[1:][owners].unsqueeze(1))

        results = self._apply_weights(padded, self.gate_up_proj[owners], self.down_proj[owners])
        rows = shim.cast(routed.rows, "int64") + shifts[shim.cast(routed.experts, "int64")]
        return moe_combine(shim.flatten(results, 0, 1), routed.weights, rows)


class MixtureOfExperts(Layer):
    """A router, and gated MLPs of which each token takes `top_k`. No token is dropped.

    `forward(x, output_router_logits=True)` also returns the `[tokens,num_experts]` logits, for a
    balancing loss.

    Args:
        scoring: "softmax" as in Qwen3 and Mixtral, or "sigmoid" as in Kimi and DeepSeek-V3. With
            that, the buffer `gate.e_score_correction_bias` is added for the choice alone.
        norm_topk_prob: Make each token's weights sum to 1.
        routed_scaling_factor: Multiplies the weights.
        num_shared_experts: How many more experts take every token.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        scoring: str = "softmax",
        norm_topk_prob: bool = True,
        routed_scaling_factor: float = 1.0,
        num_shared_experts: int = 0,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        name, face = self._title(), self._face()
        self._check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_size(name, "num_experts", num_experts, 1, 1024)
        check_size(name, "top_k", top_k, 1, num_experts)
        check_size(name, "num_shared_experts", num_shared_experts, 0, 1024)
        number_of(name, "activation", activation, ACTIVATIONS)
        if scoring not in _SCORINGS:
            raise ValueError(f"{name}: scoring must be one of {_SCORINGS}, got {scoring!r}")

        self.hidden_size, self.top_k, self.scoring = hidden_size, top_k, scoring
        self.norm_topk_prob, self.routed_scaling_factor = norm_topk_prob, routed_scaling_factor
        self.gate = face.Router(hidden_size, num_experts, scoring == "sigmoid")
        self.experts = face.Experts(hidden_size, intermediate_size, num_experts, activation)
        shared = num_shared_experts * intermediate_size
        self.shared_experts = face.GatedMLP(hidden_size, shared, activation) if shared else None

    def forward(self, x: Tensor, output_router_logits: bool = False) -> Any:
        self._check_input(x, self.hidden_size)
        shim = self._shim
        tokens = shim.flatten(x, 0, len(x.shape) - 2)
        logits = self.gate(tokens)
        if self.scoring == "softmax":
            scores, bias = shim.library.nn.functional.softmax(logits, -1), None
        else:
            scores, bias = shim.library.sigmoid(logits), self.gate.e_score_correction_bias
        y, weights, *routing = moe_dispatch(tokens, scores, self.top_k, bias=bias)
        if self.norm_topk_prob:
            weights = weights / (weights.sum(1).unsqueeze(1) + 1e-20)
        out = self.experts(y, weights * self.routed_scaling_factor, *routing).reshape(shim.sizes(x))
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return (out, logits) if output_router_logits else out
