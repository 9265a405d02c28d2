"""Writes the text by which a framework's graph holds a call, and which `native/` reads.

Saved models store it. docs/development.md gives the format.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from polykern._operator import Attrs, Operator

VERSION = 1


class _Unknown:
    """A size that is known only at run time, as is anything computed from it."""

    def _absorb(self, other: object) -> _Unknown:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = _absorb

    def __repr__(self) -> str:
        return "-1"


class Traced:
    """A tensor's shape and dtype. Two are the same tensor only if they are one object."""

    def __init__(self, shape: Sequence[Any], dtype: str) -> None:
        self.shape = [_Unknown() if size == -1 else size for size in shape]
        self.dtype = dtype


class _Tracer:
    def dtype(self, tensor: Traced) -> str:
        return tensor.dtype

    def like(self, tensor: Traced) -> Traced:
        return Traced(tensor.shape, tensor.dtype)

    laid_out_like = like

    def empty(self, shape: Sequence[int], dtype: str, beside: Traced) -> Traced:
        return Traced(shape, dtype)


class TracedCall:
    """A call on traced tensors. Its inputs and outputs are None where they are absent."""

    def __init__(self, op: Operator, inputs: Sequence[Traced | None], attrs: Attrs) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), attrs
        self.outputs: tuple[Traced | None, ...] = op.allocate(_Tracer(), *inputs, *attrs)

    def describe(self, inputs: Sequence[Traced], outputs: Sequence[Traced], shapes: bool) -> str:
        """Takes the tensors of the graph's node, in its order.

        An output may be an input, as the call leaves it, or repeat an earlier output. The node need
        not list every output of the call.
        """
        op, fields = self.op, self.op.core.fields
        values = op.core_values(self.inputs + self.outputs + self.attrs + op.constants)
        records = [f"{VERSION} {op.core.__name__.rpartition('.')[2]}"]
        for field, (kind, _, written, _), value in zip(fields, op.core.kinds, values, strict=True):
            if value is not None and kind != "Tensor":
                records.append(f"{kind} {field} {_number(op.function, field, kind, value)}")
            elif value is not None and value in inputs:
                records.append(f"{'written' if written else 'input'} {field} {inputs.index(value)}")

        listed = [*outputs, *(x for x in self.outputs if x is not None and x not in outputs)]
        for place, output in enumerate(listed):
            if output in inputs:
                source = f"alias {inputs.index(output)}"
            elif listed.index(output) < place:
                source = f"copy {listed.index(output)}"
            else:
                source = f"output {fields[[x is output for x in values].index(True)]}"
            records.append(" ".join([source, output.dtype, *map(str, output.shape * shapes)]))
        return "; ".join(records)


def passing_on(tensor: Traced, copy: bool) -> str:
    """Describes a node that runs no operator. It returns its first input, and may add a copy."""
    layout = " ".join([tensor.dtype, *map(str, tensor.shape)])
    return f"{VERSION}; alias 0 {layout}" + f"; copy 0 {layout}" * copy


def numbered(description: str, number: int) -> str:
    """Tells apart the nodes of calls that are alike."""
    return f"{description}; node {number}"


def refusal(function: str, message: str) -> str:
    """Describes a call that raises when it runs."""
    return f"{VERSION} {function}; refuse {message}"


def _number(function: str, name: str, kind: str, value: Any) -> str:
    try:
        if kind == "int" and -(2**63) <= operator.index(value) < 2**63:
            return str(operator.index(value))
        if kind == "float" and not isinstance(value, str | bytes):
            return repr(float(value))
        if kind == "bool" and value in (0, 1):
            return str(int(value))
    except (TypeError, ValueError):
        pass
    expected = {"int": "an int", "float": "a number", "bool": "a bool"}[kind]
    raise TypeError(f"{function}: {name} must be {expected}, got {value!r}")
