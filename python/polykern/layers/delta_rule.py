"""The two delta-rule layers, with the constructor arguments and parameter names of fla's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern._arguments import check_size
from polykern._operator import Array, Tensor
from polykern.layers.base import Cache, Layer
from polykern.ops.kda import kda, kda_decode

_MOST_CHANNELS = 256  # In one of kda's heads.
_MODES = ("chunk", "fused_recurrent")


class _DeltaRule(Layer):
    A_log: Tensor
    dt_bias: Tensor
    o_norm: Any
    lower_bound: float | None = None

    def __init__(
        self,
        hidden_size: int,
        expand_v: float,
        head_dim: int,
        num_heads: int,
        num_v_heads: int | None,
        mode: str,
        allow_neg_eigval: bool,
        convolution: tuple[int, bool] | None,
        layer_idx: int | None,
    ) -> None:
        super().__init__()
        name, value_heads = self._title(), num_heads if num_v_heads is None else num_v_heads
        self._check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_v_heads=value_heads)
        check_size(name, "head_dim", head_dim, 1, _MOST_CHANNELS)
        value_size = round(head_dim * expand_v)
        if value_size < 1 or not math.isclose(value_size, head_dim * expand_v, rel_tol=1e-5):
            raise ValueError(f"{name}: expand_v must make head_dim a whole number, got {expand_v}")
        if value_heads % num_heads:
            raise ValueError(
                f"{name}: num_v_heads must be a multiple of {num_heads}, got {num_v_heads}"
            )
        if mode not in _MODES:
            raise ValueError(f"{name}: mode must be one of {_MODES}, got {mode!r}")

        self.hidden_size, self.layer_idx = hidden_size, layer_idx
        self.num_heads, self.num_v_heads = num_heads, value_heads
        self.head_k_dim, self.head_v_dim = head_dim, value_size
        self.key_dim, self.value_dim = num_heads * head_dim, value_heads * value_size
        self.allow_neg_eigval, self.use_short_conv = allow_neg_eigval, convolution is not None
        # A head's value channels are independent, so a wide head runs as several narrow ones.
        fewest = -(-value_size // _MOST_CHANNELS)
        self._parts = next(n for n in range(fewest, value_size + 1) if value_size % n == 0)

        self.q_proj = self._linear(hidden_size, self.key_dim)
        self.k_proj = self._linear(hidden_size, self.key_dim)
        self.v_proj = self._linear(hidden_size, self.value_dim)
        self.b_proj = self._linear(hidden_size, value_heads)
        self.o_proj = self._linear(self.value_dim, hidden_size)
        if convolution:
            self.q_conv1d = self._face().ShortConvolution(self.key_dim, *convolution)
            self.k_conv1d = self._face().ShortConvolution(self.key_dim, *convolution)
            self.v_conv1d = self._face().ShortConvolution(self.value_dim, *convolution)

    def _add_gate_parameters(self, rates: Array, steps: int) -> None:
        """As in Mamba, the softplus of each bias starts between 0.001 and 0.1."""
        step = np.exp(self._generator().uniform(math.log(0.001), math.log(0.1), steps))
        self.A_log = self._parameter(np.log(rates), float32=True)
        self.dt_bias = self._parameter(np.log(np.expm1(step)), float32=True)

    def _decay_logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _normalised(self, out: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def new_cache(self, batch_size: int, max_length: int | None = None, dtype: Any = None) -> Cache:
        heads, weight = self.num_v_heads * self._parts, self.o_norm.weight
        shape = (batch_size, heads, self.head_k_dim, self.head_v_dim // self._parts)
        cache = {"state": self._zeros(shape, self._state_dtype(weight), weight)}
        for name in "qkv" * self.use_short_conv:
            convolution = getattr(self, f"{name}_conv1d")
            cache[name] = convolution.new_cache(batch_size, dtype=dtype)["inputs"]
        return cache

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        valid: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        self._check_input(x, self.hidden_size)
        if cache is not None:
            self._check_cache(cache, ["state", *"qkv" * self.use_short_conv], x, cu_seqlens)
        shim, heads = self._shim, len(x.shape) - 1
        q, k, v = [self._projected(name, x, cu_seqlens, valid, cache) for name in "qkv"]
        beta = self.b_proj(x)
        if self.allow_neg_eigval:
            beta = 2 * shim.library.sigmoid(shim.cast(beta, self._state_dtype(beta)))
        tokens = (
            self._heads(q, self.head_k_dim),
            self._heads(k, self.head_k_dim),
            self._heads(v, self.head_v_dim // self._parts),
            self._for_each_part(self._decay_logits(x), heads),
            self._for_each_part(beta, heads),
        )
        options: dict[str, Any] = {
            "cu_seqlens": cu_seqlens,
            "l2norm": True,
            "gate": "softplus" if self.lower_bound is None else "sigmoid",
            "A_log": self._for_each_part(self.A_log, 0),
            "dt_bias": self._for_each_part(self.dt_bias.reshape([self.num_v_heads, -1]), 0),
            "lower_bound": self.lower_bound,
            "beta_sigmoid": not self.allow_neg_eigval,
        }
        if cache is None:
            out = kda(*tokens, valid=valid, **options).out
        else:
            out = kda_decode(*tokens, cache["state"], valid=valid, **options)
        if self._parts > 1:
            out = self._heads(self._merged(out), self.head_v_dim)
        return self.o_proj(self._merged(self._normalised(out, x)))

    def _projected(
        self, name: str, x: Tensor, cu_seqlens: Tensor, valid: Tensor, cache: Cache | None
    ) -> Tensor:
        projected = getattr(self, f"{name}_proj")(x)
        if not self.use_short_conv:
            return self._shim.library.nn.functional.silu(projected)
        own = None if cache is None else {"inputs": cache[name]}
        return getattr(self, f"{name}_conv1d")(projected, cu_seqlens, valid, own)

    def _for_each_part(self, tensor: Tensor, axis: int) -> Tensor:
        if self._parts == 1:
            return tensor
        repeated = self._shim.library.stack([tensor] * self._parts, axis + 1)
        return self._shim.flatten(repeated, axis, axis + 1)


class KimiDeltaAttention(_DeltaRule):
    """Kimi Linear's layer: convolutions, `kda` with a gate for each channel, and a gated norm.

    Args:
        expand_v: A value head is this many times as wide as `head_dim`.
        num_v_heads: A multiple of `num_heads`, which is the default.
        mode: It changes nothing, since the kernel is chosen by the length.
        allow_neg_eigval: Let beta reach 2.
        safe_gate: Start `A_log` at 0. It needs `lower_bound`. No gate is unsafe here.
        lower_bound: Use the sigmoid gate, with this as the least log decay.
        layer_idx: It is only kept, since each layer has a cache of its own.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
    ) -> None:
        sizes = (hidden_size, expand_v, head_dim, num_heads, num_v_heads)
        convolution = (conv_size, conv_bias) if use_short_conv else None
        super().__init__(*sizes, mode, allow_neg_eigval, convolution, layer_idx)
        if safe_gate and lower_bound is None:
            raise ValueError(f"{self._title()}: lower_bound must be given with safe_gate, got None")
        self.lower_bound = lower_bound
        heads, rank = self.num_v_heads, self.head_v_dim
        rates = np.ones(heads) if safe_gate else self._generator().uniform(1, 16, heads)
        self._add_gate_parameters(rates, heads * head_dim)
        self.f_proj = self._sequence(
            self._linear(hidden_size, rank), self._linear(rank, heads * head_dim)
        )
        self.g_proj = self._sequence(
            self._linear(hidden_size, rank), self._linear(rank, self.value_dim, bias=True)
        )
        self.o_norm = self._face().RMSNorm(self.head_v_dim, norm_eps, gate_activation="sigmoid")

    def _decay_logits(self, x: Tensor) -> Tensor:
        return self._heads(self.f_proj(x), self.head_k_dim)

    def _normalised(self, out: Tensor, x: Tensor) -> Tensor:
        return self.o_norm(out, None, self._heads(self.g_proj(x), self.head_v_dim))


class GatedDeltaNet(_DeltaRule):
    """The layer of Gated DeltaNet and Qwen3.5, which has one gate for each head.

    Args:
        use_gate: Gate the output norm.
        output_gate_activation: "swish", which is "silu", or "sigmoid".

    The other arguments are those of `KimiDeltaAttention`.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
    ) -> None:
        sizes = (hidden_size, expand_v, head_dim, num_heads, num_v_heads)
        convolution = (conv_size, conv_bias) if use_short_conv else None
        super().__init__(*sizes, mode, allow_neg_eigval, convolution, layer_idx)
        if output_gate_activation not in (choices := ("swish", "silu", "sigmoid")):
            raise ValueError(
                f"{self._title()}: output_gate_activation must be one of {choices}, "
                f"got {output_gate_activation!r}"
            )
        self.use_gate, heads = use_gate, self.num_v_heads
        self._add_gate_parameters(self._generator().uniform(0.01, 16, heads), heads)
        self.a_proj = self._linear(hidden_size, heads)
        if use_gate:
            self.g_proj = self._linear(hidden_size, self.value_dim)
        activation = output_gate_activation.replace("swish", "silu")
        self.o_norm = self._face().RMSNorm(self.head_v_dim, norm_eps, gate_activation=activation)

    def _decay_logits(self, x: Tensor) -> Tensor:
        return self.a_proj(x)

    def _normalised(self, out: Tensor, x: Tensor) -> Tensor:
        gate = self._heads(self.g_proj(x), self.head_v_dim) if self.use_gate else None
        return self.o_norm(out, None, gate)
