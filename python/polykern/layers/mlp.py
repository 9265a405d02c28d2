from __future__ import annotations

from polykern._arguments import number_of
from polykern._operator import Tensor
from polykern.layers.base import Layer
from polykern.ops.glu import ACTIVATIONS, glu


class GatedMLP(Layer):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, as in Llama.

    Args:
        activation: One of `glu`'s.
    """

    def __init__(
        self, hidden_size: int, intermediate_size: int, activation: str = "silu", bias: bool = False
    ) -> None:
        super().__init__()
        self._check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        number_of(self._title(), "activation", activation, ACTIVATIONS)
        self.activation = activation
        self.gate_proj = self._linear(hidden_size, intermediate_size, bias)
        self.up_proj = self._linear(hidden_size, intermediate_size, bias)
        self.down_proj = self._linear(intermediate_size, hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(glu(self.gate_proj(x), self.up_proj(x), activation=self.activation))
