"""RMS norms and layer norms, recognised by what they compute."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._probing import (
    agrees,
    attempt,
    copy_with,
    inputs_of,
    probing,
    sample,
    settings_of,
)
from polykern.models._report import Report
from polykern.models._swapping import (
    is_swapped,
    is_watched,
    options_of,
    swap_forward,
    with_own_argument_names,
)

# Their names say that they normalise over other axes.
_OTHER_KINDS = ("batch", "group", "instance", "response", "spectral", "weightnorm", "normalize")
# What torch's RMSNorm takes for an eps of None, but in float64.
_MACHINE_EPS = torch.finfo(torch.float32).eps


class Norm(NamedTuple):
    """What a layer computes. The strings, but for `gate`, are the names of its attributes."""

    centered: bool
    eps: str | float
    weight: str | None
    bias: str | None
    offset: float
    gate: str | None
    width: int | None

    def eps_of(self, layer: Any) -> float:
        eps: float = getattr(layer, self.eps) if isinstance(self.eps, str) else self.eps
        return eps

    def weight_of(self, layer: Any) -> Tensor | None:
        return getattr(layer, self.weight) if self.weight else None

    def run(self, layer: Any, x: Tensor, gate: Tensor = None, residual: Tensor = None) -> Any:
        weight, eps = self.weight_of(layer), self.eps_of(layer)
        if self.centered:
            bias = getattr(layer, self.bias) if self.bias else None
            weight = weight + self.offset if self.offset else weight  # type: ignore[operator]
            return pk.layer_norm(x, weight, bias, eps=eps, residual=residual)
        return pk.rms_norm(
            x,
            weight,
            eps=eps,
            offset=self.offset,
            residual=residual,
            gate=gate,
            gate_activation=self.gate or "silu",
        )


def swap_norms(model: Any, report: Report) -> None:
    found: dict[object, Norm | None] = {}
    for name, layer in model.named_modules():
        kind = type(layer).__name__.lower()
        if "norm" not in kind or any(x in kind for x in _OTHER_KINDS) or is_swapped(layer):
            continue
        if any(layer.children()):
            continue
        shapes = tuple((name, x.shape) for name, x in layer._parameters.items() if x is not None)
        if (key := (type(layer), settings_of(layer), shapes)) not in found:
            with probing():
                found[key] = _recognise(layer)
        if norm := found[key]:
            operator = "layer_norm" if norm.centered else "rms_norm"
            has_one_input = inputs_of(layer) == (1, 1)
            swap_forward(report, name, layer, operator, _forward_for, norm, has_one_input)
        else:
            report._skip(name, "norm: it is not an RMS norm or a layer norm of the last axis")


def _recognise(layer: Any) -> Norm | None:
    parameters = {name: x for name, x in layer._parameters.items() if x is not None}
    shapes = {x.shape for x in parameters.values()} | {
        (x,) if isinstance(x, int) else tuple(x)
        for x in [getattr(layer, "normalized_shape", None)]
        if x
    }
    if (
        len(shapes) > 1
        or any(len(x) != 1 or x[0] < 2 for x in shapes)
        or any(x is not None for x in layer._buffers.values())
    ):
        return None
    if any(torch.is_tensor(x) for x in vars(layer).values()):
        return None
    width = shapes.pop()[0] if shapes else None
    copy = copy_with(layer, {name: sample(width or 0) for name in parameters}, {})
    norms = _candidates(layer, list(parameters), width)
    return next((norm for norm in norms if _passes_probe(copy, norm)), None)


def _candidates(layer: Any, parameters: list[str], width: int | None) -> Iterator[Norm]:
    needed, taken = inputs_of(layer)
    takes_gate = "gate" in inspect.signature(type(layer).forward).parameters
    gates = ["silu", "sigmoid"] * (taken > 1) + [None] * (needed == 1 and not takes_gate)
    named = [name for name, x in vars(layer).items() if isinstance(x, float) and 0 <= x < 1]
    epsilons: list[str | float] = [*named, 1e-5, 1e-6, _MACHINE_EPS]
    roles: list[Any] = [(*parameters, None, None)[:2]] if len(parameters) <= 2 else []
    for centered, eps, (weight, bias), offset, gate in product(
        (False, True), epsilons, roles, (0.0, 1.0), gates
    ):
        if not (gate if centered else bias) and (weight or not offset):
            yield Norm(centered, eps, weight, bias, offset, gate, width)


def _passes_probe(layer: Any, norm: Norm) -> bool:
    """Tiny inputs show eps, and huge ones any clamp. A rank that it refuses never comes."""
    passed = False
    for width in [norm.width] if norm.width else [24, 1024, 3]:
        for rank, scale in ((3, 1e-4), (2, 1.0), (3, 1e3), (4, 1e-3), (5, 1e-6)):
            layer.training = rank % 2 == 1
            xs = [scale * (sample(*(2, 3, 1, 2)[: rank - 1], width) + 0.3)]
            xs += [4 * sample(*xs[0].shape)] * bool(norm.gate)
            got = attempt(type(layer).forward, layer, *[x.requires_grad_() for x in xs])
            if got is None and norm.width:
                continue
            if not agrees(got, expected := norm.run(layer, *xs), 1e-4):
                return False
            grad = sample(*got.shape)
            grads = [attempt(torch.autograd.grad, y, xs[0], grad) for y in (got, expected)]
            if width > 8 and not (grads[0] and agrees(grads[0][0], grads[1][0], 1e-3)):
                return False
            passed = True
    return passed


def _forward_for(base: type, norm: Norm, has_one_input: bool) -> Callable[..., Tensor]:
    return with_own_argument_names(_forward, base) if has_one_input else _forward_with_gate


def _forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    if not torch.jit.is_scripting():  # TorchScript compiles only the other branch.
        return _normalise(self, x)
    return self._own_forward(x)


def _forward_with_gate(self: Any, *inputs: Any, **keywords: Any) -> Tensor:
    norm = options_of(self)[0]
    if inputs and not keywords.keys() - {"gate"}:
        x, gate, *others = (*inputs, *keywords.values(), None)
        if (gate is not None) == bool(norm.gate) and all(other is None for other in others):
            return _normalise(self, x, *[gate] * bool(norm.gate))
    decline(self, "norm", "it is given other arguments than we know")
    return self._own_forward(*inputs, **keywords)


def _normalise(layer: Any, *inputs: Tensor) -> Tensor:
    norm = options_of(layer)[0]
    if reason := _why_not(layer, norm, *inputs):
        decline(layer, "norm", reason)
        return layer._own_forward(*inputs)
    dtype = inner = _result_dtype(layer, norm, *inputs)
    for x in inputs:
        inner = inner if x.dtype == inner else torch.promote_types(inner, x.dtype)
    y = norm.run(layer, *[x if x.dtype == inner else x.to(inner) for x in inputs])
    return y if y.dtype == dtype else y.to(dtype)


def _why_not(layer: Any, norm: Norm, x: Tensor, gate: Tensor | None = None) -> str | None:
    if not isinstance(x, torch.Tensor):
        return "it is being traced"
    if reason := why_not_now(x, gate, norm.weight_of(layer)):
        return reason
    if (
        x.ndim == 0
        or x.shape[-1] != (norm.width or x.shape[-1])
        or (gate is not None and gate.shape != x.shape)
    ):
        return "it broadcasts its inputs"
    if norm.eps == _MACHINE_EPS and x.dtype == torch.float64:
        return "its eps depends on the dtype"
    return None


_dtypes: WeakKeyDictionary[Any, dict[tuple[Any, ...], torch.dtype]] = WeakKeyDictionary()


def _result_dtype(layer: Any, norm: Norm, *inputs: Tensor) -> torch.dtype:
    """Norms differ in how they mix dtypes, so the layer's own code is asked, on no rows."""
    if torch.compiler.is_compiling():  # The compiler drops this call, since nothing reads it.
        return layer._own_forward(*inputs).dtype
    weight, device = norm.weight_of(layer), inputs[0].device.type
    autocast = (
        device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    )
    key = (
        device,
        autocast,
        weight is None or weight.dtype,
        *[x.dtype for x in inputs],
    )
    if key not in (known := _dtypes.setdefault(layer, {})):
        with torch.no_grad():
            empty = [x.new_empty((0, *x.shape[x.ndim > 1 :])) for x in inputs]
            known[key] = layer._own_forward(*empty).dtype
    return known[key]


def fusable(layer: Any, x: Tensor) -> Norm | None:
    """What the layer computes, if a caller may do that in its place."""
    options = options_of(layer)
    if not options or not isinstance(norm := options[0], Norm) or norm.gate or is_watched(layer):
        return None
    return None if _why_not(layer, norm, x) else norm


def add_and_normalise(layer: Any, residual: Any, x: Any) -> tuple[Tensor, Tensor]:
    """Returns `layer(residual + x)` and that sum."""
    if (
        (norm := fusable(layer, x))
        and isinstance(residual, torch.Tensor)
        and not why_not_now(residual)
        and (x.shape, x.dtype, x.device) == (residual.shape, residual.dtype, residual.device)
        and _result_dtype(layer, norm, x) == x.dtype
    ):
        y, total = norm.run(layer, x, residual=residual)
        return y, total
    total = residual + x
    return layer(total), total
