"""Compiles an operator's declaration into a plain function that allocates its outputs.

The core could work the shapes out, but only for known sizes. This function also takes torch's
symbolic ones and Paddle's unknown ones, and leaves them so.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from polykern import _arguments, _native

# A result's dtype is passed to an operator as a place in this.
DTYPES = ("float32", "float16", "bfloat16", "float64")


class Allocator(Protocol):
    """Makes an operator's outputs: real tensors, or only their shapes while a graph is traced."""

    def dtype(self, tensor: Any) -> str: ...

    def like(self, tensor: Any) -> Any:
        """A contiguous tensor of the same shape and dtype."""

    def laid_out_like(self, tensor: Any) -> Any:
        """A tensor of the same shape and dtype, with its axes in the same order in memory."""

    def empty(self, shape: Sequence[int], dtype: str, beside: Any) -> Any:
        """A contiguous tensor on the device of `beside`."""


def compile_allocation(
    function: str,
    signature: _native.Signature,
    parameters: Sequence[str],
    values: Mapping[str, str],
    optional: Sequence[str],
    outputs: Sequence[str],
    lead: str,
    chosen_dtype: str,
) -> Callable[..., tuple[Any, ...]]:
    """Returns `allocate(new, *parameters)`, where `new` is an `Allocator`.

    Args:
        values: For each field of the core but the outputs, the parameter or literal that fills it.
        optional: The fields that may be None.
        outputs: The fields to allocate.
        lead: The parameter on whose device they are.
        chosen_dtype: An expression for the dtype of an output that the core leaves to the caller.
    """
    # A tensor's first rule is its main one.
    rules = {rule.name: rule for rule in reversed(signature.tensors)}
    results = "".join(f"{_output(rules[name], optional, lead)}, " for name in outputs)

    # Only what the shapes rest on is checked here. The core checks all of it again.
    limits = [
        _unless_none(rule.name, optional, _limit(rule))
        for rule in signature.numbers
        if rule.name in _names_in(results)
    ]
    read = _names_in(results, *limits)
    ranks: list[str] = []
    for rule in rules.values():  # Last to first, since a rule reads only the tensors before it.
        if f"{rule.name}_shape" in read and values[rule.name] != "None":
            ranks.insert(0, _unless_none(rule.name, optional, _rank(rule, values[rule.name])))
            read |= _names_in(ranks[0])

    lines = [*_reads(read, values, optional, outputs, chosen_dtype), *ranks, *limits]
    source = "\n    ".join(
        [f"def allocate(new, {', '.join(parameters)}):", *lines, f"return ({results})"]
    )
    scope = {**vars(_arguments), "DTYPES": DTYPES, "function": function}
    exec(compile(source, f"<outputs of {function}>", "exec"), scope)
    allocate: Callable[..., tuple[Any, ...]] = scope["allocate"]
    return allocate


def _names_in(*sources: str) -> set[str]:
    return set(re.findall(r"\w+", " ".join(sources)))


def _reads(
    read: set[str],
    values: Mapping[str, str],
    optional: Sequence[str],
    outputs: Sequence[str],
    chosen_dtype: str,
) -> Iterator[str]:
    yield from (f"{name}_dtype = {chosen_dtype}" for name in outputs if f"{name}_dtype" in read)
    for name, value in values.items():
        if read & {name, f"{name}_shape", f"{name}_dtype"} and value != name:
            yield f"{name} = {value}"
        if f"{name}_shape" in read and value != "None":
            yield f"{name}_shape = {_unless_none(name, optional, f'{name}.shape')}"
        if f"{name}_dtype" in read:
            yield f"{name}_dtype = new.dtype({name})"


def _unless_none(name: str, optional: Sequence[str], expression: str) -> str:
    return f"(None if {name} is None else {expression})" if name in optional else expression


def _rank(rule: _native.TensorSignature, parameter: str) -> str:
    rank = f"len({rule.name}_shape)"
    if rule.least_rank == rule.most_rank:
        fits = f"{rank} == {rule.least_rank}"
    else:
        fits = f"{rule.least_rank} <= {rank} <= {rule.most_rank}"
    return f"({fits} or refuse_shape(function, {parameter!r}, {rule.meaning!r}, {parameter}))"


def _limit(rule: _native.NumberSignature) -> str:
    if rule.choices:
        return f"check_choice(function, {rule.name!r}, {rule.name}, {tuple(rule.choices)})"
    return f"check_size(function, {rule.name!r}, {rule.name}, {rule.least}, {rule.most})"


def _output(rule: _native.TensorSignature, optional: Sequence[str], lead: str) -> str:
    if rule.model:
        like = "laid_out_like" if rule.keeps_layout else "like"
        made = _unless_none(rule.model, optional, f"new.{like}({rule.model})")
    else:
        made = f"new.empty({rule.shape}, {rule.dtype}, {lead})"
    return f"({made} if {rule.condition} else None)" if rule.condition else made
