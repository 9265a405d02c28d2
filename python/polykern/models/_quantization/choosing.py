"""Which of a model's weights are quantised, and how."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from polykern._arguments import type_name
from polykern.models._linear import Linear
from polykern.models._quantization.adapters import adapters_in
from polykern.models._quantization.stored import BITS, GROUP_SIZES, Quantized, Weight, is_in_rwkv
from polykern.models._report import Report

Patterns = str | Iterable[str] | None

# transformers' part adds its experts.
KINDS: list[type[Quantized]] = [Linear]
_ROUTERS = ("gate", "router", "shared_expert_gate")
_MOST_INT8_TERMS = 131_071
_INT4_GROUP = 32


class Request(NamedTuple):
    """The arguments of `function`."""

    function: str
    scheme: str
    group_size: int | None
    include: list[str] | None
    exclude: list[str] | None


class Target(NamedTuple):
    path: str
    weight: Weight
    scheme: str
    group: int | None
    is_in_rwkv: bool


def checked_request(
    function: str, scheme: str, group_size: int | None, include: Patterns, exclude: Patterns
) -> Request:
    if not isinstance(scheme, str) or scheme not in BITS:
        raise ValueError(f"{function}: scheme must be one of {tuple(BITS)}, got {scheme!r}")
    sizes = (None,) if scheme == "a8w8" else (None, *GROUP_SIZES)
    if group_size not in sizes:
        raise ValueError(f"{function}: group_size must be one of {sizes}, got {group_size!r}")
    lists = _listed(function, "include", include), _listed(function, "exclude", exclude)
    return Request(function, scheme, group_size and int(group_size), *lists)


def choose(model: Any, request: Request, report: Report) -> list[Target]:
    """The report learns why each of the others is left."""
    _check_patterns(model, request)
    heads, adapters, shared = _heads_in(model), adapters_in(model), _shared_in(model)
    targets = []
    for path, module in model.named_modules():
        kind = next((x for x in KINDS if x.is_one(module)), None)
        if kind is None:
            continue
        name = _plain_name(path)
        leaf = name.rpartition(".")[2]
        is_named = any(x.rpartition(".")[2] == leaf for x in _matching(name, request.include))
        is_included = request.include is None or _matching(name, request.include)
        reasons = {
            "it is the model itself, so put it in a container": not path,
            "it is not included": not is_included,
            "it is excluded": _matching(name, request.exclude),
            "it is quantised already": isinstance(module, Quantized),
            "it is the output layer": module in heads and not is_named,
            "it belongs to an adapter": module in adapters,
            "it routes tokens": leaf in _ROUTERS and not is_named,
            "something else has replaced its forward": "forward" in vars(module)
            and "_old_forward" not in vars(module),
        }
        weights = [Weight(kind, module, x) for x in kind.prefixes if x in module._parameters]
        scheme = kind.scheme_for(request.scheme)
        group = request.group_size or (_INT4_GROUP if scheme == "w4" else None)
        reason = _first(reasons) or kind.why_not(module) or _why_not(weights, shared, scheme, group)
        if reason:
            report._skip(path, reason)
        else:
            targets += [Target(path, x, scheme, group, is_in_rwkv(model, path)) for x in weights]
    return targets


def _why_not(weights: list[Weight], shared: set[int], scheme: str, group: int | None) -> str | None:
    if not weights:
        return "its weight is computed from other parameters"
    for weight in weights:
        parameter = weight.module._parameters[weight.name]
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            return f"its weight is a {type(parameter).__name__}, and no plain float parameter"
        size = weight.shape[-1]
        reasons = {
            "it is offloaded, so quantise it while loading": is_offloaded(weight.module),
            "its weight is shared": id(parameter) in shared,
            f"groups of {group} do not divide its {size} inputs": size % (group or 1),
            "its sums could overflow int32": scheme == "a8w8" and size > _MOST_INT8_TERMS,
        }
        if reason := _first(reasons):
            return reason
    return None


def is_offloaded(module: Any) -> bool:
    """A device map's hooks then fetch its parameters for each call."""
    return "_hf_hook" in vars(module) and any(x.is_meta for x in module.parameters(recurse=False))


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _heads_in(model: Any) -> set[Any]:
    owners = [x for x in model.modules() if hasattr(x, "get_output_embeddings")]
    heads = [x.get_output_embeddings() for x in owners]
    return {x for head in heads if isinstance(head, nn.Module) for x in head.modules()}


def _shared_in(model: Any) -> set[int]:
    """The ids of parameters that several modules hold, or will once transformers has tied them."""
    uses = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    tied = getattr(model, "all_tied_weights_keys", {})
    names = {*tied, *tied.values()}
    listed = {id(x) for name, x in model.named_parameters() if name in names and x.is_meta}
    return listed | {key for key, count in uses.items() if count > 1}


def _listed(function: str, argument: str, patterns: Patterns) -> list[str] | None:
    if patterns is None:
        return None
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed: list[Any] = list(patterns) if is_many else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{function}: {argument} must be glob patterns of module names, got "
                f"{type_name(pattern)}"
            )
    return listed


def _check_patterns(model: Any, request: Request) -> None:
    names = [_plain_name(path) for path, _ in model.named_modules()]
    for argument, patterns in (("include", request.include), ("exclude", request.exclude)):
        for pattern in patterns or ():
            if not any(_matching(name, [pattern]) for name in names):
                raise ValueError(
                    f"{request.function}: {argument} must match modules, got {pattern!r}, which "
                    f"matches none. Their names are like {max(names, key=len)!r}."
                )


def _plain_name(path: str) -> str:
    """Without an adapter's wrapper."""
    return path.removesuffix(".base_layer")


def _matching(name: str, patterns: list[str] | None) -> list[str]:
    """A pattern may match any run of the name's parts."""
    return [x for x in patterns or () if fnmatchcase(f".{name}.", f"*.{x}.*")]
