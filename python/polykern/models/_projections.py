"""Linear layers, run together with their neighbours so that the backward pass moves less."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import why_not_now
from polykern.models._swapping import is_plain_linear
from polykern.ops.glu import ACTIVATIONS, RECOMPUTING
from polykern.torch._private import is_jit_tracing

# While a decoding step is captured, the streams on which its projections run side by side.
side_streams: ContextVar[Sequence[Any]] = ContextVar("polykern_side_streams", default=())


def _is_eager_training(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_jit_tracing():
        return False
    return type(x) is torch.Tensor and x.ndim > 1 and not x.is_meta and not why_not_now(x)


def project_all(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Calls each layer on x. For plain linear layers, the GEMMs sum x's gradient themselves."""
    if (
        _is_eager_training(x)
        and x.requires_grad
        and not torch.is_autocast_enabled(x.device.type)
        and all(map(is_plain_linear, layers))
    ):
        outputs: tuple[Tensor, ...] = _Sharing.apply(
            x, *[t for layer in layers for t in (layer.weight, layer.bias)]
        )
        return outputs
    if not torch.compiler.is_compiling() and (streams := side_streams.get()):
        return _side_by_side(x, layers, [torch.cuda.current_stream(), *streams])
    return tuple([layer(x) for layer in layers])


def _side_by_side(x: Tensor, layers: Sequence[Any], streams: Sequence[Any]) -> tuple[Tensor, ...]:
    """Each stream waits for the first before it allocates, so no memory is reused too soon."""
    main, *others = streams = streams[: len(layers)]
    for stream in others:
        stream.wait_stream(main)
    try:
        results = []
        for i, layer in enumerate(layers):
            with torch.cuda.stream(streams[i % len(streams)]):
                results.append(layer(x))
        return tuple(results)
    finally:
        for stream in others:
            main.wait_stream(stream)


class _Sharing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.set_materialize_grads(False)
        # Results that are views could not be edited in place.
        return tuple(
            torch.nn.functional.linear(x, *pair).detach()
            for pair in zip(weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        total: Tensor = None
        results: list[Tensor | None] = [None] * 2 * len(grads)
        for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is None:
                continue
            rows, shape = grad.flatten(0, -2), grad.shape[:-1]
            total = (rows @ weight).to(rows.dtype) if total is None else total.addmm_(rows, weight)
            results[2 * i] = rows.T @ x.flatten(0, -2) if ctx.needs_input_grad[2 * i + 1] else None
            results[2 * i + 1] = rows.sum(0) if ctx.needs_input_grad[2 * i + 2] else None
        return None if total is None else total.view(*shape, total.shape[1]), *results


def project_gated(layer: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """`layer(glu(gate, up))`. For a plain linear layer, the backward pass recomputes its input."""
    if not (_is_eager_training(gate) and is_plain_linear(layer) and layer.weight.requires_grad):
        return layer(pk.glu(gate, up, activation=activation))
    device = gate.device.type
    is_cast = torch.is_autocast_enabled(device)
    if gate.dtype != (torch.get_autocast_dtype(device) if is_cast else layer.weight.dtype):
        return layer(pk.glu(gate, up, activation=activation))

    weight, bias = (
        layer.weight.to(gate.dtype),
        None if layer.bias is None else layer.bias.to(gate.dtype),
    )
    y = _Recomputing.apply(gate, up, weight, bias, activation)
    # Checkpointing stops its second pass once all is saved, and so skips this product too.
    with torch.no_grad():
        inner = pk.glu(gate, up, activation=activation).flatten(0, -2)
        multiply = torch.mm if bias is None else partial(torch.addmm, bias)
        multiply(inner, weight.T, out=y.detach().flatten(0, -2))
    return y


class _Recomputing(torch.autograd.Function):
    """The gradients of `linear(glu(gate, up), weight, bias)`. The caller fills the result in."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor, activation: str
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = ACTIVATIONS[activation]
        return gate.new_empty(*gate.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        grad_gate, grad_up, inner = RECOMPUTING.call(
            gate=gate, up=up, grad_out=(grad @ weight).to(gate.dtype), activation=ctx.activation
        )
        grad = grad.flatten(0, -2)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        return grad_gate, grad_up, grad.T @ inner.flatten(0, -2), grad_bias, None


def project_in_float32(x: Tensor, weight: Tensor) -> Tensor:
    """The backward pass casts x again, so that no float32 copy of it is kept."""
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.ndim == 2
    if is_plain and _is_eager_training(x) and not torch.is_autocast_enabled(x.device.type):
        return _Widening.apply(x, weight)
    return torch.nn.functional.linear(x.float(), weight.float())


class _Widening(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return torch.nn.functional.linear(x.float(), weight.float()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_weight = None if x is None else grad.flatten(0, -2).T @ x.flatten(0, -2).float()
        return grad @ weight.float() if ctx.needs_input_grad[0] else None, grad_weight
