"""Gated MLPs, recognised by what they compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._probing import (
    agrees,
    inputs_of,
    probing,
    projections_of,
    run_with_projections,
    sample,
    settings_of,
)
from polykern.models._projections import project_all, project_gated
from polykern.models._report import Report
from polykern.models._swapping import (
    is_swapped,
    is_watched,
    options_of,
    swap_forward,
    with_own_argument_names,
)
from polykern.ops.glu import ACTIVATIONS


class GatedMlp(NamedTuple):
    """It is `down(activation(gate(x)) * up(x))`. These name its children."""

    gate: str
    up: str | None  # Without it, `gate` gives the gate's half and then the other.
    down: str
    activation: str
    others: tuple[tuple[str, type], ...]  # Those that we no longer call, and their classes.


def swap_gated_mlps(model: Any, report: Report) -> None:
    found: dict[object, GatedMlp | None] = {}
    for name, layer in model.named_modules():
        if is_swapped(layer) or not _has_the_shape(layer):
            continue
        children = tuple(
            (name, type(x), x.out_features if name in projections_of(layer) else settings_of(x))
            for name, x in layer.named_children()
        )
        if (key := (type(layer), settings_of(layer), children)) not in found:
            with probing():
                found[key] = _recognise(layer)
        if mlp := found[key]:
            swap_forward(report, name, layer, "glu", _forward_for, mlp)
        else:
            report._skip(name, "glu: it computes something else than one of ours")


def _has_the_shape(layer: Any) -> bool:
    """Two projections of one size, or one of twice that, and another that reads such a size."""
    sizes = [(x.in_features, x.out_features) for x in projections_of(layer).values()]
    if len(sizes) not in (2, 3) or isinstance(layer, nn.Sequential) or inputs_of(layer)[0] != 1:
        return False
    if "attention" in type(layer).__name__.lower() or hasattr(layer, "A_log"):
        return False
    for i, (inner, outer) in enumerate(sizes):
        others = sizes[:i] + sizes[i + 1 :]
        if (
            others[0] == others[-1]
            and others[0][1] * len(others) == 2 * inner
            and (len(others) == 2 or others[0][0] == outer)
        ):
            return True
    return False


def _recognise(layer: Any) -> GatedMlp | None:
    projections = projections_of(layer)
    others = {name: x for name, x in layer.named_children() if name not in projections}
    if inputs_of(layer)[1] != 1 or any(
        x is not None for x in (*layer._parameters.values(), *layer._buffers.values())
    ):
        return None
    if any(
        x.state_dict() or ("Drop" in type(x).__name__ and type(x) is not nn.Dropout)
        for x in others.values()
    ):
        return None
    classes = tuple((name, type(x)) for name, x in others.items())
    # The largest scale shows any clamp.
    found = [
        _readings(layer, scale, training)
        for scale, training in ((2, False), (2, True), (1e4, True))
    ]
    shared = [x for x in found[0] if all(x in readings for readings in found)]
    return GatedMlp(*shared[0], classes) if shared else None


def _readings(layer: Any, scale: float, training: bool) -> list[tuple[str, str | None, str, str]]:
    projections = projections_of(layer)
    for width in {x.in_features for x in projections.values()}:
        x = sample(2, 3, width)
        y, calls = run_with_projections(layer, x, scale, {}, training)
        if (
            y is None
            or len({call.name for call in calls}) != len(calls)
            or len(calls) != len(projections)
        ):
            continue
        *firsts, down = calls
        if not agrees(y, down.y, 0) or not all(agrees(call.x, x, 0) for call in firsts):
            continue
        orders: Any = [firsts, firsts[::-1]] if len(firsts) == 2 else [[firsts[0], None]]
        return [
            (gate.name, up and up.name, down.name, activation)
            for gate, up in orders
            for activation in filter(None, ACTIVATIONS)
            if (up or gate.y.shape[-1] % 2 == 0)
            and (not up or up.y.shape == gate.y.shape)
            and agrees(down.x, pk.glu(gate.y, up and up.y, activation=activation), 1e-5)
        ]
    return []


def _forward_for(base: type, mlp: GatedMlp) -> Callable[..., Tensor]:
    return with_own_argument_names(_forward, base)


def _forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    if not torch.jit.is_scripting():  # TorchScript compiles only the other branch.
        return _run(self, x)
    return self._own_forward(x)


def _run(layer: Any, x: Tensor) -> Tensor:
    mlp = options_of(layer)[0]
    if not (reason := _why_not(layer, mlp, x)):
        first = getattr(layer, mlp.gate)
        gate, up = project_all(x, first, getattr(layer, mlp.up)) if mlp.up else (first(x), None)
        is_mixed = up is not None and up.dtype != gate.dtype
        reason = "its projections differ in dtype" if is_mixed else why_not_now(gate, up)
    if reason:
        decline(layer, "glu", reason)
        return layer._own_forward(x)

    return project_gated(getattr(layer, mlp.down), gate, up, mlp.activation)


def _why_not(layer: Any, mlp: GatedMlp, x: Tensor) -> str | None:
    if not isinstance(x, torch.Tensor):
        return "it is being traced"
    for name, cls in mlp.others:
        child = getattr(layer, name)
        if cls is nn.Dropout and child.training and getattr(child, "p", 0):
            return "it has dropout"
        if type(child) is not cls or is_watched(child):
            return f"its {name} has a hook, or has been replaced"
    return why_not_now(x)
