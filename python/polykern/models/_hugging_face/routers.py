"""Routers keep their own code for the logits, and `moe_route` does what comes after that."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import permutations, product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.experts import are_experts
from polykern.models._probing import agrees, attempt, probing, sample
from polykern.models._projections import project_in_float32
from polykern.models._quantization.stored import Quantized
from polykern.models._report import Report
from polykern.models._rewriting import Source, expression, has_source, names_in, statements
from polykern.models._swapping import is_swapped, names_in_forward, swap_forward

Pairs = tuple[tuple[str, Any], ...]
# A probe sees only one side of a branch on these.
_UNSEEN = {"training", "device", "is_cuda", "is_grad_enabled"}
_IN_FLOAT32 = r"([\w.]+)\.(?:float\(\)|type\(torch\.float32\))"


class Routing(NamedTuple):
    """What a router does with its logits, while its attributes have these `settings`."""

    experts: int
    settings: Pairs
    bias: str | None  # An attribute or an argument.
    options: Pairs
    dtype_of: str | None  # "input" or "logits", if the weights take the dtype of either.


class _Parts:
    """A forward that ends in `return logits, weights, experts`, split where the logits are made."""

    def __init__(self, cls: Any) -> None:
        self.source = Source(cls.forward)
        self.layer, *self.arguments = (x.arg for x in self.source.tree.args.args)
        self.logits, self.cut, body = "", 0, self.source.tree.body
        match body[-1]:
            case ast.Return(ast.Tuple([ast.Name(logits), _, _])) if self.arguments:
                makes = (i + 1 for i, line in enumerate(body) if _assigns(line, logits))
                self.logits, self.cut = logits, max(makes, default=0)
        self.tail = body[self.cut :]
        nodes = [x for line in self.tail for x in ast.walk(line)]
        self.attributes = [x for x in nodes if isinstance(x, ast.Attribute)]


def _assigns(line: ast.stmt, name: str) -> bool:
    stored = [x for x in ast.walk(line) if isinstance(getattr(x, "ctx", None), ast.Store)]
    return name in names_in(*stored)


def _are_ours(layer: Any) -> bool:
    return are_experts(layer) and (hasattr(layer, "_polykern") or isinstance(layer, Quantized))


def swap_routers(model: Any, report: Report) -> None:
    """Those beside experts that are ours, which take weights of any dtype."""
    for path, block in model.named_modules():
        children = {f"{path}.{name}".lstrip("."): x for name, x in block.named_children()}
        stacks = [x for x in children.values() if _are_ours(x)]
        for name, layer in children.items():
            if not stacks or is_swapped(layer) or "topk" not in names_in_forward(type(layer)):
                continue
            weight: Any = getattr(layer, "weight", None)
            count = len(weight) if torch.is_tensor(weight) else stacks[0].num_experts
            if routing := _routing_of(layer, count):
                swap_forward(report, name, layer, "moe_route", _forward_for, routing)
            else:
                report._skip(name, "moe_route: it chooses or weighs in another way")


def _routing_of(layer: Any, count: int) -> Routing | None:
    if not has_source(type(layer).forward) or not (parts := _Parts(type(layer))).cut:
        return None
    read = [x.attr for x in parts.attributes if ast.unparse(x.value) == parts.layer]
    values = {name: getattr(layer, name, None) for name in read}
    tensors = [name for name, x in values.items() if torch.is_tensor(x)] + parts.arguments[1:]
    settings = tuple((name, x) for name, x in values.items() if name not in tensors)
    if (
        len(tensors) > 1
        or not 1 < count <= 1024
        or any(x.attr in _UNSEEN or isinstance(x.ctx, ast.Store) for x in parts.attributes)
        or names_in(*parts.tail).count(parts.layer) > len(read)
        or not all(isinstance(x, int | float | str | None) for _, x in settings)
    ):
        return None
    return _recognise(layer.__class__, count, settings, tensors[0] if tensors else None)


@cache
def _recognise(cls: Any, count: int, settings: Pairs, bias_name: str | None) -> Routing | None:
    parts = _Parts(cls)
    parts.source.tree.body = statements(f"{parts.logits} = {parts.layer}.polykern") + parts.tail
    tail = parts.source.function()
    with probing():
        logits = (2 * sample(256, count)).requires_grad_()
        bias = 0.2 * sample(count) if bias_name else None

        given = {bias_name: bias.clone()} if bias_name and bias is not None else {}

        def run(x_dtype: Any, dtype: Any) -> Any:
            layer = SimpleNamespace(polykern=logits.to(dtype), **dict(settings), **given)
            others = [given[name] for name in parts.arguments[1:]]
            return attempt(tail, layer, sample(256, 8).to(x_dtype), *others)

        low, high = torch.bfloat16, torch.float32
        with torch.enable_grad():
            if not all(results := [run(high, high), run(low, high), run(low, low)]):
                return None
            if any(not torch.equal(x, bias) for x in given.values()):  # The tail updates it.
                return None
            if (expected := attempt(_dense, logits, *results[0][1:])) is None:
                return None
            rounds = [result[1].dtype == low for result in results[1:]]
            dtype_of = "input" if rounds[0] else "logits" if rounds[1] else None
            for options in _candidates(results[0][2].shape[-1], [x for _, x in settings]):
                ours = attempt(pk.moe_route, logits, bias=bias, **options)
                if ours and agrees(_dense(logits, *ours), expected, 1e-3):
                    return Routing(count, settings, bias_name, tuple(options.items()), dtype_of)
    return None


def _dense(logits: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Every expert's weight, and a gradient of the logits."""
    dense = torch.zeros_like(logits).scatter(1, experts.long(), weights)
    return torch.cat(
        [dense.detach(), *torch.autograd.grad(dense, logits, logits.detach().cos())], 1
    )


def _candidates(k: int, settings: list[Any]) -> Iterator[dict[str, Any]]:
    numbers = [x for x in settings if type(x) in (int, float)]
    pairs = permutations(dict.fromkeys(x for x in numbers if type(x) is int), 2)
    groupings = [(1, 1, 2), *((*x, best) for x in pairs if x[0] > x[1] for best in (2, 1))]
    names = "scale", "scoring", "normalize", "groups", "top_groups", "group_k"
    scales = dict.fromkeys([1.0, *map(float, reversed(numbers))])
    for *others, grouping in product(scales, ("softmax", "sigmoid"), (True, False), groupings):
        yield dict(zip(names, (*others, *grouping), strict=True), k=k)


def _forward_for(base: Any, routing: Routing) -> Any:
    parts = _Parts(base)
    _spare_float32_copies(parts.source)
    route = parts.source.use("route", partial(_route, routing))
    given = [parts.layer, parts.arguments[0], parts.logits]
    if bias := routing.bias:
        given.append(bias if bias in parts.arguments else f"{parts.layer}.{bias}")
    parts.source.tree.body[parts.cut : parts.cut] = statements(
        f"if polykern_routed := {route}({', '.join(given)}):\n"
        f"    return {parts.logits}, *polykern_routed"
    )
    return parts.source.function()


def _spare_float32_copies(source: Source) -> None:
    if getattr(source.module, "F", None) is not torch.nn.functional:
        return
    for call in source.calls():
        if found := re.fullmatch(rf"F\.linear\({_IN_FLOAT32}, {_IN_FLOAT32}\)", ast.unparse(call)):
            call.func = ast.Name(source.use("project_in_float32", project_in_float32))
            call.args = [expression(name) for name in found.groups()]


def _route(
    routing: Routing, layer: Any, x: Tensor, logits: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor] | None:
    reason = why_not_now(logits, bias)
    if any([getattr(layer, name, None) != value for name, value in routing.settings]):
        reason = "its settings have changed"
    shapes = [logits.shape[1:], *([getattr(bias, "shape", None)] if routing.bias else [])]
    if any([shape != (routing.experts,) for shape in shapes]):
        reason = "its logits or its bias have another shape"
    if reason:
        decline(layer, "moe_route", reason)
        return None
    bias = None if bias is None else bias.detach()
    weights, experts = pk.moe_route(logits, bias=bias, **dict(routing.options))
    like = {"input": x, "logits": logits, None: weights}[routing.dtype_of]
    return weights.to(like.dtype), experts.long()
