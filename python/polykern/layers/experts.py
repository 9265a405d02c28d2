"""A mixture of experts, with the parameter names of transformers' models."""

from __future__ import annotations

from typing import Any

import numpy as np

from polykern._arguments import check_size, number_of
from polykern._operator import Tensor
from polykern.layers.base import Layer
from polykern.ops.experts import moe_experts
from polykern.ops.glu import ACTIVATIONS
from polykern.ops.routing import SCORINGS, moe_route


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
        self.activation = activation
        self.gate_up_proj = self._random_parameter(count, 2 * intermediate_size, hidden_size)
        self.down_proj = self._random_parameter(count, hidden_size, intermediate_size)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        stacks = self.gate_up_proj, self.down_proj
        return moe_experts(x, experts, weights, *stacks, activation=self.activation)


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
        number_of(name, "scoring", scoring, SCORINGS)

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
        weights, experts = moe_route(
            logits,
            self.top_k,
            scoring=self.scoring,
            bias=self.gate.e_score_correction_bias if self.scoring == "sigmoid" else None,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        out = self.experts(tokens, experts, weights).reshape(shim.sizes(x))
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return (out, logits) if output_router_logits else out
