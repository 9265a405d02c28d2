"""Writes docs/api.md from the docstrings. With --check, it fails if that page is out of date."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
MODULES = ("polykern", "polykern.models", "polykern.distributed")
OPENING = """# API reference

`python ci/api_reference.py` writes this page from the docstrings. [The rules](rules.md) hold for
every function, and the [drop-ins](compat.md) have the signatures of the originals.
"""
LAYERS = """`nn` is `polykern.torch.nn`, `polykern.paddle.nn` or `polykern.oneflow.nn`.
[Layers](layers.md) says how to call them."""


def _statements(module: str) -> list[ast.stmt]:
    path = ROOT.joinpath("python", *module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    ).body


def _exports(module: str) -> list[str]:
    assignments = (s for s in _statements(module) if isinstance(s, ast.Assign))
    (listed,) = (s for s in assignments if "__all__" in ast.dump(s))
    return list(ast.literal_eval(listed.value))


def _constructor(layer: ast.ClassDef) -> ast.FunctionDef:
    (init,) = (x for x in layer.body if isinstance(x, ast.FunctionDef) and x.name == "__init__")
    init.name, init.args.args = layer.name, init.args.args[1:]
    return init


def _public(module: str) -> Iterator[tuple[ast.FunctionDef | ast.ClassDef, list[ast.stmt]]]:
    """The source is read and not imported, so this needs neither a build nor a framework."""
    statements = _statements(module)
    homes = {x.name: s.module for s in statements if isinstance(s, ast.ImportFrom) for x in s.names}
    for name in _exports(module):
        for node in (neighbours := _statements(str(homes[name]))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                yield node, neighbours


def _signature(function: ast.FunctionDef, neighbours: list[ast.stmt]) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = f"{function.name}({ast.unparse(function.args)})".replace("'", '"')
    returned = ast.unparse(function.returns) if function.returns else ""
    for cls in (x for x in neighbours if isinstance(x, ast.ClassDef) and x.name == returned):
        fields = [ast.unparse(x.target) for x in cls.body if isinstance(x, ast.AnnAssign)]
        text += f" -> ({', '.join(fields)})" if cls.bases else f" -> {returned}"
    return textwrap.fill(text, 100, subsequent_indent=" " * (len(function.name) + 1))


def _markdown(docstring: str) -> str:
    opening, *sections = re.split(r"^(Args|Attributes|Returns):\n", docstring, flags=re.MULTILINE)
    parts = [opening.strip()]
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        body, _, after = text.partition("\n\n")
        body = textwrap.dedent(body).strip()
        if heading == "Returns":
            parts.append(f"Returns {body}")
        else:
            parts.append(
                re.sub(r"^(\w+):", r"- `\1`:", body.replace("\n    ", "\n  "), flags=re.MULTILINE)
            )
        parts.append(after.strip())
    return "\n\n".join(filter(None, parts))


def _page() -> str:
    parts = [OPENING.strip()]
    for module in MODULES:
        parts.append(f"## {module}")
        for node, neighbours in _public(module):
            parts.append(f"### {module}.{node.name}")
            if isinstance(node, ast.FunctionDef):
                parts.append(f"```\n{_signature(node, neighbours)}\n```")
            parts.append(_markdown(ast.get_docstring(node) or ""))
    parts += ["## Layers", LAYERS]
    faces = _exports("polykern.torch.nn")
    for node, _ in _public("polykern.layers"):
        if isinstance(node, ast.ClassDef) and node.name in faces:
            signature = _signature(_constructor(node), [])
            parts += [f"### nn.{node.name}", f"```\n{signature}\n```"]
            parts.append(_markdown(ast.get_docstring(node) or ""))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(_page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != _page():
        sys.exit("docs/api.md is out of date. Run python ci/api_reference.py.")
