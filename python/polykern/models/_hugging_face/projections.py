"""Fuses the linear layers around an attention or a delta rule."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch

from polykern._operator import Tensor
from polykern.models._declining import why_not_now
from polykern.models._projections import project_all, project_gated
from polykern.models._rewriting import Source, statements

_INPUT = "hidden_states"
_CONDITIONAL = ast.IfExp | ast.BoolOp | ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp


def fuse_projections(source: Source) -> None:
    _share_input(source)
    for block in source.blocks():
        for i in reversed(range(len(block) - 1)):
            text = "\n".join(map(ast.unparse, block[i : i + 2]))
            if found := re.fullmatch(
                r"(\w+) = \1 \* torch\.sigmoid\((\w+)\)\n\1 = (self\.\w+)\(\1\)", text
            ):
                x, gate, layer = found.groups()
                block[i : i + 2] = statements(
                    f"{x} = {source.use('gated', _gated)}({layer}, {x}, {gate})"
                )


def _gated(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    if (x.shape, x.dtype) != (gate.shape, gate.dtype) or why_not_now(x, gate):
        return layer(x * torch.sigmoid(gate))
    return project_gated(layer, gate, x, "sigmoid")


def _share_input(source: Source) -> None:
    """Takes the first run of plain assignments in which projections read the layer's input."""
    body, first = source.tree.body, 0
    calls: list[ast.Call] = []
    for i, statement in enumerate(body):
        is_plain = isinstance(statement, ast.Assign) and _INPUT not in "".join(
            map(ast.unparse, statement.targets)
        )
        if calls and not is_plain:
            break
        first = first if calls else i
        calls += _projections(statement) if is_plain else []
    if len(calls) < 2:
        return
    # Each result is popped, so that it lives no longer than before.
    layers = ", ".join(ast.unparse(call.func) for call in calls)
    for i, call in enumerate(calls):
        call.func, call.args = ast.Name("polykern_projected.pop"), [ast.Constant(i)]
    helper = source.use("project_all", project_all)
    body[first:first] = statements(
        f"polykern_projected = dict(enumerate({helper}({_INPUT}, {layers})))"
    )


def _projections(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call) and re.fullmatch(
        rf"self\.\w*proj\w*\({_INPUT}\)", ast.unparse(node)
    ):
        yield node
    elif not isinstance(node, _CONDITIONAL):
        for child in ast.iter_child_nodes(node):
            yield from _projections(child)
