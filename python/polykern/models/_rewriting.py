"""Edits a function's source, where a fusion spans several of a layer's children.

The result is an ordinary function of the same module. Tracebacks and debuggers show its lines.
"""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache, partial, update_wrapper
from itertools import count
from types import CellType, CodeType, FunctionType
from typing import Any

_serial_numbers = count(1)


class Source:
    """A function's syntax tree, and the helpers that edits have put in it."""

    def __init__(self, function: Any) -> None:
        self._function, self._own = function, inspect.unwrap(function)
        self.tree = copy.deepcopy(_definition(self._own))
        self.module = sys.modules[self._own.__globals__["__name__"]]
        self.names = names_in_code(self._own.__code__)
        self._helpers: dict[str, object] = {}

    def use(self, name: str, helper: object) -> str:
        """The name by which the source can call a helper."""
        self._helpers[f"polykern_{name}"] = helper
        return f"polykern_{name}"

    def stand_in(self, name: str, helper: object) -> None:
        """Puts a helper wherever the source names a global."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and node.id == name:
                node.id = self.use(name, helper)

    def redirect(self, name: str, helper: object, first: str = "") -> None:
        """Calls a helper in place of a global. Its first argument is `first`, or the layer."""
        bound = first or self.tree.args.args[0].arg
        for call in self.calls():
            if isinstance(call.func, ast.Name) and call.func.id == name:
                call.func.id = self.use(name, helper)
                call.args.insert(0, ast.Name(bound))
        for node in ast.walk(self.tree):  # It may also be chosen first, and called later.
            if isinstance(node, ast.Name) and node.id == name:
                node.id = f"{self.use('partial', partial)}({self.use(name, helper)}, {bound})"

    def blocks(self) -> Iterator[list[ast.stmt]]:
        for node in ast.walk(self.tree):
            for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
                if isinstance(block, list):
                    yield block

    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    def function(self) -> Any:
        """The edited function, in copies of the original's decorators."""
        own = self._own
        cells = dict(zip(own.__code__.co_freevars, own.__closure__ or (), strict=True))
        cells |= {name: CellType(helper) for name, helper in self._helpers.items()}
        # Helpers are closure variables, and private names need the class to be mangled.
        owner = ["_", *own.__qualname__.split(".")][-2].strip("<>")
        outer: Any = ast.parse(f"def _({', '.join(cells)}):\n class {owner}: pass")
        self.tree.decorator_list, outer.body[0].body[0].body = [], [self.tree]
        text, file = (
            ast.unparse(outer) + "\n",
            f"<polykern {next(_serial_numbers)}: {own.__qualname__}>",
        )
        linecache.cache[file] = (len(text), None, text.splitlines(True), file)
        module = compile(text, file, "exec", __future__.annotations.compiler_flag)
        code = next(x for x in _codes(module) if x.co_name == own.__code__.co_name)
        edited = copy_function(own, code, tuple(cells[name] for name in code.co_freevars))
        return _decorated(self._function, edited)


def has_source(function: Any) -> bool:
    """Whether a `Source` can be made of it."""
    while wrapped := getattr(function, "__wrapped__", None):
        if not any(_holds(cell, wrapped) for cell in getattr(function, "__closure__", None) or ()):
            return False
        function = wrapped
    is_imported = (
        inspect.isfunction(function) and function.__globals__.get("__name__") in sys.modules
    )
    return is_imported and _find_definition(function) is not None


def statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def names_in(*nodes: ast.AST) -> list[str]:
    return [x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)]


def names_in_code(code: CodeType) -> tuple[str, ...]:
    """Its globals and attributes, with those of its lambdas and comprehensions."""
    return tuple(dict.fromkeys(name for part in _codes(code) for name in part.co_names))


def copy_function(function: Any, code: CodeType, closure: Any) -> Any:
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    del update_wrapper(made, function).__wrapped__
    return made


def _decorated(function: Any, innermost: Any) -> Any:
    if not (wrapped := getattr(function, "__wrapped__", None)):
        return innermost
    inner = _decorated(wrapped, innermost)
    closure = tuple(CellType(inner) if _holds(x, wrapped) else x for x in function.__closure__)
    made = copy_function(function, function.__code__, closure)
    made.__wrapped__ = inner
    return made


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def _definition(function: Any) -> ast.FunctionDef:
    if (found := _find_definition(function)) is None:
        raise RuntimeError(f"the source of {function.__qualname__} is missing, or has changed")
    return found


def _find_definition(function: Any) -> ast.FunctionDef | None:
    """The file may have changed since it was imported, so it must compile to the same code."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definition, compiled = _definitions(text).get((code.co_name, code.co_firstlineno), (None, None))
    return definition if compiled == code else None


@lru_cache(8)
def _definitions(text: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, CodeType | None]]:
    try:
        tree = ast.parse(text)
        codes = {
            (x.co_name, x.co_firstlineno): x
            for x in _codes(compile(tree, "", "exec", dont_inherit=True))
        }
    except SyntaxError:
        return {}
    nodes = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
    keys = [(x.name, min([x.lineno, *(line.lineno for line in x.decorator_list)])) for x in nodes]
    return {key: (x, codes.get(key)) for key, x in zip(keys, nodes, strict=True)}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
