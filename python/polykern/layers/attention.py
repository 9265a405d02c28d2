from __future__ import annotations

from typing import Any

from polykern._arguments import check_size
from polykern._operator import Tensor
from polykern.layers.base import Cache, Layer
from polykern.layers.rows import LeftAligned
from polykern.ops.attention import attention, attention_decode
from polykern.ops.rope import rope


class Attention(Layer):
    """Causal self-attention with grouped keys and RoPE, with Qwen3's parameter names.

    Args:
        num_kv_heads: It divides `num_heads`, which is the default.
        head_dim: `hidden_size / num_heads` by default. It is at most 256.
        qk_norm: Pass each head of q and k through an RMS norm.
        window_size: How many tokens each one sees, itself included. By default it sees all.
        rope_theta: RoPE's base, or None for no rotation.
        dropout: The share of attention weights to drop in training.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float | None = 10000.0,
        softcap: float = 0.0,
        dropout: float = 0.0,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        name, key_heads = self._title(), num_heads if num_kv_heads is None else num_kv_heads
        self._check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=key_heads)
        if num_heads % key_heads:
            raise ValueError(f"{name}: num_kv_heads must divide {num_heads}, got {num_kv_heads}")
        size = hidden_size // num_heads if head_dim is None else head_dim
        check_size(name, "head_dim", size, 1, 256)
        if window_size is not None:
            self._check_sizes(window_size=window_size)

        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, key_heads
        self.head_dim, self.window_size, self.qk_norm = size, window_size, qk_norm
        self.rope_theta, self.softcap, self.dropout = rope_theta, softcap, dropout
        self.q_proj = self._linear(hidden_size, num_heads * size, qkv_bias)
        self.k_proj = self._linear(hidden_size, key_heads * size, qkv_bias)
        self.v_proj = self._linear(hidden_size, key_heads * size, qkv_bias)
        self.o_proj = self._linear(num_heads * size, hidden_size)
        if qk_norm:
            self.q_norm = self._face().RMSNorm(size, norm_eps)
            self.k_norm = self._face().RMSNorm(size, norm_eps)

    def new_cache(self, batch_size: int, max_length: int | None = None, dtype: Any = None) -> Cache:
        self._check_sizes(max_length=max_length)
        shape: Any = (batch_size, max_length, self.num_kv_heads, self.head_dim)
        weight = self.k_proj.weight
        return {
            "k": self._zeros(shape, dtype, weight),
            "v": self._zeros(shape, dtype, weight),
            "lengths": self._zeros((batch_size,), "int32", weight),
        }

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        valid: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        self._check_input(x, self.hidden_size)
        if cache is not None:
            self._check_cache(cache, ["k", "v", "lengths"], x, cu_seqlens)
        if cache is None:
            # Scores depend only on differences of position, so sequences may start anywhere.
            out = attention(
                *self._project(x, None),
                causal=True,
                valid=valid,
                cu_seqlens_q=cu_seqlens,
                cu_seqlens_k=cu_seqlens,
                dropout=self.dropout if self.training else 0.0,
                **self._scoring(),
            )
            return self.o_proj(self._merged(out))
        if cu_seqlens is None and valid is None:
            return self._decode(x, cache, self._shim.sizes(x)[1])
        # A cache's rows have no gaps. The padding that is appended is overwritten by the next call.
        rows = LeftAligned(self._shim, x, cu_seqlens, valid)
        return rows.restore(self._decode(rows.gather(x), cache, rows.counts))

    def _decode(self, x: Tensor, cache: Cache, counts: Any) -> Tensor:
        shim, before = self._shim, self._shim.cast(cache["lengths"], "int64")
        q, k, v = self._project(x, before.unsqueeze(1) + shim.arange(shim.sizes(x)[1], x))
        out = attention_decode(q, cache["k"], cache["v"], before, k=k, v=v, **self._scoring())
        shim.assign(cache["lengths"], shim.cast(before + counts, "int32"))
        return self.o_proj(self._merged(out))

    def _project(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = [
            self._heads(f(x), self.head_dim) for f in (self.q_proj, self.k_proj, self.v_proj)
        ]
        if self.rope_theta is None:
            return (self.q_norm(q), self.k_norm(k), v) if self.qk_norm else (q, k, v)
        norms: dict[str, Any] = {}
        if self.qk_norm:
            norms = {
                "norm_weights": [self.q_norm.weight, self.k_norm.weight],
                "eps": self.q_norm.eps,
            }
        q, k = rope(q, k, positions=positions, base=self.rope_theta, **norms)
        return q, k, v

    def _scoring(self) -> dict[str, Any]:
        window = None if self.window_size is None else (self.window_size - 1, 0)
        return {"window": window, "softcap": self.softcap}
