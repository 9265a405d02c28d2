"""Adds a layer's residual in the norm that comes next."""

from __future__ import annotations

import ast
import re
from functools import cache
from typing import Any

from polykern.models._hugging_face.rule import Rule
from polykern.models._norms import Norm, add_and_normalise
from polykern.models._rewriting import Source, has_source, statements
from polykern.models._swapping import options_of

# It goes by names, so that all the layers of a class get one subclass, as FSDP's policies expect.
_NORM = r"self\.\w*(?:norm|Norm|ln)\w*"


def _concerns(layer: Any) -> bool:
    has_norms = any(isinstance(x, Norm) for child in layer.children() for x in options_of(child))
    return has_norms and _has_additions(layer.__class__)


@cache
def _has_additions(cls: Any) -> bool:
    is_theirs = cls.__module__.startswith(("transformers.", "transformers_modules."))
    return is_theirs and has_source(cls.forward) and _fuse(Source(cls.forward)) > 0


def _fuse(source: Source) -> int:
    helper, count = source.use("add_and_normalise", add_and_normalise), 0
    for block in source.blocks():
        for i in reversed(range(len(block))):
            if found := _fused(helper, block[i : i + 3]):
                block[i : i + found[0]] = statements(found[1])
                count += 1
    return count


def _fused(helper: str, lines: list[ast.stmt]) -> tuple[int, str] | None:
    """How many of these statements to replace, and with what."""

    def call(norm: str, *terms: ast.expr) -> str:
        return f"{helper}({norm}, {', '.join(map(ast.unparse, terms))})"

    match lines[0]:
        # total = a + b; other = total; y = norm(total). The second may be missing.
        case ast.Assign([ast.Name(total)], ast.BinOp(a, ast.Add(), b)):
            after = "".join(ast.unparse(x) + "\n" for x in lines[1:])
            if found := re.match(rf"(\w+ = {total}\n)?(\w+) = ({_NORM})\({total}\)\n", after):
                other, y, norm = found.groups("")
                text = f"polykern_y, {total} = {call(norm, a, b)}\n{other}{y} = polykern_y"
                return 2 + bool(other), text
        # y = norm(a + b)
        case ast.Assign([ast.Name(y)], ast.Call(layer, [ast.BinOp(a, ast.Add(), b)], [])):
            if re.fullmatch(_NORM, norm := ast.unparse(layer)):
                return 1, f"{y} = {call(norm, a, b)}[0]"
    return None


def _rewrite(source: Source) -> None:
    _fuse(source)


RULE = Rule("residual", _concerns, lambda *_: None, _rewrite)
