"""KDA's forget gates, which are modules. Our kernel can apply their activation itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from polykern._operator import Tensor
from polykern.models._probing import agrees, probing, projections_of, run_with_projections, sample
from polykern.models._report import Report
from polykern.models._swapping import is_swapped, is_watched, options_of, swap_forward


class Gate(NamedTuple):
    """The names of the projections that it applies in turn, and of any lower bound."""

    projections: tuple[str, ...]
    lower_bound: str | None

    def options(self, layer: Any) -> dict[str, Any]:
        options = {"gate": "softplus", "A_log": layer.A_log, "dt_bias": layer.dt_bias}
        if self.lower_bound:
            options |= {"gate": "sigmoid", "lower_bound": getattr(layer, self.lower_bound)}
        return options


def log_decay(
    g: Tensor, gate: str, A_log: Tensor, dt_bias: Tensor, lower_bound: float | None = None
) -> Tensor:
    """What `pk.kda` makes of a raw gate with these options."""
    z = g.float() + dt_bias.float().view(g.shape[2:])
    rate = A_log.float().exp().view(-1, *[1] * (g.ndim - 3))
    return (
        lower_bound * torch.sigmoid(rate * z)
        if gate == "sigmoid"
        else -rate * torch.nn.functional.softplus(z)
    )


def mark_gate(report: Report, name: str, layer: Any) -> None:
    """It keeps its forward, for when anything calls it."""
    if is_swapped(layer):
        return
    with probing():
        gate = _recognise(layer)
    if gate:
        swap_forward(report, name, layer, "kda", _forward_for, gate)
    else:
        report._skip(name, "kda: it is not a gate that we know")


def _forward_for(base: Any, gate: Gate) -> Any:
    return base.forward


def _recognise(layer: Any) -> Gate | None:
    projections = projections_of(layer)
    if (
        layer._parameters.keys() != {"A_log", "dt_bias"}
        or projections.keys() != layer._modules.keys()
    ):
        return None
    parameters = {name: sample(*x.shape) for name, x in layer._parameters.items()}
    x = sample(2, 3, next(iter(projections.values())).in_features if projections else 1)
    g, calls = run_with_projections(layer, x, 10, parameters, True)
    inputs = [x, *(call.y for call in calls)]
    if (
        g is None
        or not calls
        or not all(agrees(call.x, x, 0) for call, x in zip(calls, inputs, strict=False))
    ):
        return None
    if inputs[-1].shape[-1] != parameters["dt_bias"].numel():
        return None
    raw = inputs[-1].unflatten(-1, (parameters["A_log"].numel(), -1))
    bounds = [name for name, x in vars(layer).items() if isinstance(x, int | float) and x < 0]
    for gate in (Gate(tuple(call.name for call in calls), bound) for bound in (None, *bounds)):
        if agrees(g, log_decay(raw, **gate.options(layer) | parameters), 1e-4):
            return gate
    return None


def run_gate(layer: Any, x: Tensor) -> tuple[Tensor, dict[str, Any] | None]:
    """Returns g for `pk.kda`, and the options that it needs if it is raw."""
    options = options_of(layer)
    if not options or not isinstance(gate := options[0], Gate) or is_watched(layer):
        return layer(x), None
    for name in gate.projections:
        x = getattr(layer, name)(x)
    return x.unflatten(-1, (layer.A_log.numel(), -1)), gate.options(layer)
