"""Rotary embeddings, recognised by what they compute, with any head norm before them fused in."""

from __future__ import annotations

import ast
import inspect
import re
from functools import cache, partial
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.rule import (
    Rule,
    functions_in,
    functions_of,
    module_of,
    torch_function,
    why_replaced,
)
from polykern.models._norms import fusable
from polykern.models._probing import agrees, attempt, probing, sample
from polykern.models._rewriting import Source, expression, names_in

_FUNCTIONS = r"apply\w*_(rotary|rope)"
_UNKNOWN = "it is not a rotation that we know"
# The shapes of an input and of a table, but for their last axes.
_LAYOUTS = {"BHSD": ((2, 3, 5), (2, 5)), "BSHD": ((2, 5, 3), (2, 5)), "SHD": ((5, 3), (5,))}


class Rotation(NamedTuple):
    layout: str
    # "halves", "interleaved", or "sorted": the inputs are interleaved and the results in halves.
    pairing: str
    # An entry for each "channel", for each "pair", or for each pair and then a "repeat".
    table: str
    is_partial: bool = False  # It passes on the channels that its tables do not cover.
    promotes: bool = False  # With float32 tables, its results are float32.

    def rotated(self, cos: Tensor) -> int:
        count: int = cos.shape[-1] * (2 if self.table == "pair" else 1)
        return count

    def run(self, xs: list[Tensor], cos: Tensor, sin: Tensor, **norm: Any) -> list[Tensor]:
        count = self.rotated(cos)
        if self.table == "repeat":
            cos, sin = cos[..., : count // 2], sin[..., : count // 2]
        if self.pairing == "sorted":
            xs = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in xs]
        flips = self.layout == "BHSD"
        xs = [x.transpose(1, 2) if flips else x for x in xs]
        interleaved = self.pairing == "interleaved"
        ys = pk.rope(*xs, cos=cos, sin=sin, rotary_dim=count, interleaved=interleaved, **norm)
        return [y.transpose(1, 2) if flips else y for y in (ys if len(xs) > 1 else [ys])]


@torch.compiler.assume_constant_result
def _rotation_of(module: ModuleType, name: str, *call: Any) -> tuple[Any, ...] | None:
    rotation = _recognise(torch_function(module, name), *call)
    return rotation and tuple(rotation)


@cache
def _recognise(
    function: Any, inputs: tuple[str, ...], options: tuple[tuple[str, Any], ...], rank: int | None
) -> Rotation | None:
    """What a call with these tensors and options does. Without a rank, any layout may fit."""
    count = len(inputs)

    def run(xs: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        tensors = {name: x.clone() for name, x in zip(inputs, xs, strict=True)}
        ys = attempt(function, **tensors, cos=cos, sin=sin, **dict(options))
        return list(ys) if isinstance(ys, tuple) else [ys]

    def fits(rotation: Rotation, width: int, covered: int) -> bool:
        shape, table = _LAYOUTS[rotation.layout]
        xs = [sample(*shape, width) for _ in range(count)]
        cos, sin = sample(2, *table, covered // (2 if rotation.table == "pair" else 1))
        ys = run(xs, cos, sin)
        return len(ys) == count and all(map(agrees, ys, rotation.run(xs, cos, sin)))

    layouts = [x for x in _LAYOUTS if rank in (None, len(x))]
    kinds = layouts, ("halves", "interleaved", "sorted"), ("channel", "pair", "repeat")
    with probing():
        for rotation in (Rotation(*kind) for kind in product(*kinds)):
            if not fits(rotation, 24, 24) or not fits(rotation, 128, 128):
                continue
            shape, table = _LAYOUTS[rotation.layout]
            xs, cos = (
                [sample(*shape, 8).half()] * count,
                sample(*table, 4 if rotation.table == "pair" else 8),
            )
            same, mixed = (
                {getattr(y, "dtype", None) for y in run(xs, x, x)} for x in (cos.half(), cos)
            )
            if same != {torch.float16} or mixed not in ({torch.float16}, {torch.float32}):
                return None
            is_partial = (
                rotation.pairing != "sorted" and fits(rotation, 24, 8) and fits(rotation, 128, 96)
            )
            return rotation._replace(is_partial=is_partial, promotes=mixed != same)
    return None


def _parameters(module: ModuleType, name: str) -> tuple[str, ...]:
    return tuple(inspect.signature(torch_function(module, name)).parameters)


def _inputs(names: tuple[str, ...]) -> tuple[str, ...]:
    """The one or two tensors that come before the tables, or none for any other signature."""
    return next((names[:n] for n in (1, 2) if names[n : n + 2] == ("cos", "sin")), ())


def _why_not(layer: Any, _: list[Any]) -> str | None:
    """It is enough that one of the layer's functions is known, with its default options."""
    module, reasons = module_of(layer), []
    for name in functions_of(layer, _FUNCTIONS):
        inputs = _inputs(_parameters(module, name))
        is_known = inputs and _rotation_of(module, name, inputs, (), None)
        reasons.append(why_replaced(module, name) or (None if is_known else _UNKNOWN))
    return reasons[0] if all(reasons) else None


def _rewrite(source: Source) -> None:
    for name in functions_in(source, _FUNCTIONS):
        names = _parameters(source.module, name)
        if _inputs(names):
            _take_head_norms(source, name)
            source.redirect(name, partial(_rotate, source.module, name, names))


def _take_head_norms(source: Source, function: str) -> None:
    """Moves `q = self.q_norm(...)` and the same for k into `q, k = function(q, k, ...)`."""
    for block in source.blocks():
        for i, statement in enumerate(block):
            text = ast.unparse(statement) if isinstance(statement, ast.Assign) else ""
            if not (call := re.match(rf"\(?(\w+), (\w+)\)? = {function}\(\1, \2, ", text)):
                continue
            found = [_last_norm(block[:i], name) for name in call.groups()]
            rest = names_in(statement.value)  # type: ignore[attr-defined]
            if (
                not found[0]
                or not found[1]
                or found[0][3] != found[1][3]
                or any(rest.count(x) > 1 for x in call.groups())
            ):
                continue
            for assignment, _, inner, transposed in filter(None, found):
                assignment.value = expression(f"({inner})" + ".transpose(1, 2)" * transposed)
            norms = expression(f"({found[0][1]}, {found[1][1]}, {found[0][3]})")
            statement.value.keywords.append(ast.keyword("head_norms", norms))  # type: ignore[attr-defined]


def _last_norm(block: list[ast.stmt], name: str) -> tuple[ast.Assign, str, str, bool] | None:
    """The statement, the norm, its input, and whether its result is transposed."""
    match next((x for x in reversed(block) if name in names_in(x)), None):
        case ast.Assign([ast.Name(target)], value) as statement if target == name:
            if transposed := ast.unparse(value).endswith(").transpose(1, 2)"):
                value = value.func.value if isinstance(value, ast.Call) else None  # type: ignore[attr-defined, assignment]
            match value:
                case ast.Call(ast.Attribute(ast.Name("self"), norm), [inner], []) if "norm" in norm:
                    return statement, f"self.{norm}", ast.unparse(inner), transposed
    return None


def _rotate(
    module: ModuleType,
    name: str,
    names: tuple[str, ...],
    layer: Any,
    /,
    *arguments: Any,
    head_norms: Any = None,
    **keywords: Any,
) -> Any:
    given = dict(zip(names, arguments, strict=False)) | keywords
    inputs = tuple([x for x in names[: names.index("cos")] if given.get(x) is not None])
    xs, cos, sin = [given.pop(x) for x in inputs], given.pop("cos"), given.pop("sin")
    options = tuple([(x, value) for x, value in given.items() if value is not None])
    if not (reason := why_replaced(module, name)):
        is_simple = (
            all(isinstance(value, int) for _, value in options) and xs and torch.is_tensor(xs[0])
        )
        found = _rotation_of(module, name, inputs, options, xs[0].ndim) if is_simple else None
        reason = _why_not_call(rotation := Rotation(*found), xs, cos, sin) if found else _UNKNOWN

    norm = None if reason or not head_norms else _fused_norm(rotation, head_norms, xs, cos)
    if head_norms and not norm:
        xs = [
            child(x.transpose(1, 2)).transpose(1, 2) if head_norms[2] else child(x)
            for child, x in zip(head_norms[:2], xs, strict=True)
        ]
    if not reason and len({x.dtype for x in xs}) > 1:
        reason = "its queries and keys differ in dtype"
    if reason:
        decline(layer, "rope", reason)
        return getattr(module, name)(
            **dict(zip(inputs, xs, strict=True)), cos=cos, sin=sin, **given
        )
    if rotation.promotes and cos.dtype != xs[0].dtype and not _is_cast(cos):
        xs = [x.to(torch.promote_types(x.dtype, cos.dtype)) for x in xs]
    ys = rotation.run(xs, cos, sin, **norm or {})
    return tuple(ys) if len(ys) > 1 else ys[0]


def _is_cast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _fused_norm(
    rotation: Rotation, head_norms: Any, xs: list[Tensor], cos: Tensor
) -> dict[str, Any] | None:
    """The options of `pk.rope` that stand for the two norms, if there are any."""
    options, weights = [], []
    for layer, x in zip(head_norms[:2], xs, strict=True):
        norm = fusable(layer, x)
        if not norm or norm.centered or rotation.pairing == "sorted":
            return None
        options.append((norm.eps_of(layer), norm.offset))
        weights.append(weight := norm.weight_of(layer))
        if x.dtype != xs[0].dtype or (
            weight is not None and weight.dtype != x.dtype and not _is_cast(cos)
        ):
            return None
    if options[0] != options[1]:
        return None
    return {"norm_weights": weights, "eps": options[0][0], "norm_offset": options[0][1]}


def _why_not_call(rotation: Rotation, xs: list[Any], cos: Any, sin: Any) -> str | None:
    if not all(isinstance(x, torch.Tensor) for x in (*xs, cos, sin)):
        return "it is given something else than tensors"
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return "its angles are learnt, and our tables have no gradient"
    layout = rotation.layout
    if cos.ndim != len(layout) - 1 or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return "its tables do not match its inputs"
    count = rotation.rotated(cos)
    for x in xs:
        if (
            x.ndim != len(layout)
            or x.shape[layout.index("S")] != cos.shape[-2]
            or x.shape[-1] != xs[0].shape[-1]
        ):
            return "its tables do not match its inputs"
        if "B" in layout and (len(cos) not in (1, len(x)) or len(x) != len(xs[0])):
            return "it broadcasts its inputs"
        if count % 2 or count > x.shape[-1] or (count < x.shape[-1] and not rotation.is_partial):
            return _UNKNOWN
    return why_not_now(*xs, cos, sin)


RULE = Rule("rope", lambda layer: bool(functions_of(layer, _FUNCTIONS)), _why_not, _rewrite)
