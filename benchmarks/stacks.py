"""The stacks that users train transformers models with. Each gives the loss of some tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.workload import Tensor

Loss = Callable[[Tensor], Tensor]


def _stock(model: Any) -> Loss:
    return lambda tokens: model(tokens, labels=tokens, use_cache=False).loss


def _polykern(model: Any) -> Loss:
    from polykern.models import accelerate

    if (report := accelerate(model)).skipped:
        raise AssertionError(str(report))
    return _stock(model)


def _with_fla(model: Any) -> None:
    """transformers takes fla's delta rules by itself, but not its convolution."""
    source: Any = sys.modules[type(model).__module__]
    if not hasattr(source, "causal_conv1d_fn"):
        return
    from fla.modules.causal_conv1d import causal_conv1d

    @torch.compiler.disable
    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor = None, activation: Any = None, **_: Any
    ) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    source.causal_conv1d_fn = convolve
    if hasattr(source, "torch_chunk_gated_delta_rule"):
        source.torch_chunk_gated_delta_rule = _cudnn_gated_delta_rule


@torch.compiler.disable
def _cudnn_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> Any:
    """fla refuses this one's backward pass on Hopper with Triton 3.6."""
    from cudnn.linear_attention.ops import gated_delta_net
    from fla.modules.norm.l2norm import l2norm

    rows, length = v.shape[:2]
    inputs = [l2norm(x.contiguous()) for x in (q, k)] + [v, g.float(), beta.float()]
    offsets = torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=v.device)
    out = gated_delta_net(*[x.flatten(0, 1).contiguous() for x in inputs], offsets)[0]
    return out.view_as(v), None


def _through(
    head: Callable[[Tensor, Tensor, Tensor], Tensor], model: Any, tokens: Tensor
) -> Tensor:
    x = model.model(tokens, use_cache=False)[0].flatten(0, 1)
    labels = tokens.roll(-1, 1)
    labels[:, -1] = -100
    return head(model.lm_head.weight, x, labels.flatten())


def _liger(model: Any) -> Loss:
    from liger_kernel import ops, transformers
    from liger_kernel.transformers.swiglu import LigerExperts

    def norm(layer: Any, x: Tensor) -> Tensor:
        if hasattr(layer, "eps"):  # Its weight is centred on zero.
            return ops.LigerRMSNormFunction.apply(
                x, layer.weight, layer.eps, 1.0, "gemma", False, None
            )
        return ops.LigerRMSNormFunction.apply(
            x, layer.weight, layer.variance_epsilon, 0.0, "llama", True, None
        )

    def gated_norm(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
        from fla.modules.norm.fused_norm_gate import rms_norm_gated

        return rms_norm_gated(
            x, gate, layer.weight, None, layer.activation, eps=layer.variance_epsilon
        )

    def mlp(layer: Any, x: Tensor) -> Tensor:
        return layer.down_proj(ops.LigerSiLUMulFunction.apply(layer.gate_proj(x), layer.up_proj(x)))

    _with_fla(model)
    forwards = {
        "RMSNorm": norm,
        "RMSNormGated": gated_norm,
        "MLP": mlp,
        "Experts": LigerExperts.forward,
    }
    for layer in model.modules():
        for ending in filter(type(layer).__name__.endswith, forwards):
            layer.forward = partial(forwards[ending], layer)
    source: Any = sys.modules[type(model).__module__]
    if not hasattr(source, "causal_conv1d_fn"):  # The hybrids rotate part of a head, or none.
        source.apply_rotary_pos_emb = transformers.liger_rotary_pos_emb
    return partial(_through, transformers.LigerFusedLinearCrossEntropyLoss(), model)


def _compiled(model: Any) -> Loss:
    @torch.compile(dynamic=False)
    def head(weight: Tensor, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy((x @ weight.T).float(), labels)

    _with_fla(model)
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return partial(_through, head, model)


STACKS: dict[str, Callable[[Any], Loss]] = {
    "polykern": _polykern,
    "transformers": _stock,
    "Liger + fla": _liger,
    "torch.compile + fla": _compiled,
}
