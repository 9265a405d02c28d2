"""The language in which ops/ declares operators, and from which the shims register them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

from polykern import _native

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
Tensors: TypeAlias = tuple[Any, ...]  # None where an optional one is absent.
Attrs: TypeAlias = tuple[Any, ...]


class GradientError(ValueError, RuntimeError):
    """A gradient was asked of an argument that has none. Frameworks raise RuntimeError for this."""


class Allocator(Protocol):
    """Makes an operator's outputs: real tensors, or only their shapes while a graph is traced."""

    def dtype(self, tensor: Tensor) -> str: ...

    def like(self, tensor: Tensor) -> Tensor:
        """A contiguous tensor of the same shape and dtype."""

    def laid_out_like(self, tensor: Tensor) -> Tensor:
        """A tensor of the same shape and dtype, with its axes in the same order in memory."""

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        """A contiguous tensor on the device of `beside`."""


class Settings(Protocol):
    """What the user has asked of the framework as a whole."""

    def wants_determinism(self) -> bool: ...


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool = False
    grad: bool = False
    written: bool = False
    # "policy" follows amp.policy, and "float32" is cast to that. Without a role it is left alone.
    autocast: Literal["policy", "float32", None] = None


@dataclass(frozen=True)
class Output:
    name: str
    grad: bool = False


@dataclass(frozen=True)
class Attr:
    name: str
    type: Literal["bool", "float", "float?", "int", "int?"]
    default: object = ...  # Required if left out.
    in_core: bool = True  # False if only `allocate` reads it.


class Operator:
    """One operator of the core, as the frameworks see it.

    Args:
        name: Its name in each framework.
        function: The public function that errors and `amp.policy` name it by.
        lead: The input whose library and device decide where it runs.
        allocate: Called with an Allocator, then the inputs, then the attrs. Returns the outputs.
        backward: Its gradient, matched by name. That operator reads any of this one's inputs,
            outputs and attrs, and `grad_<output>`. It returns `grad_<input>`.
        batched: Called with the inputs and attrs. Names the inputs and outputs whose first axis is
            a batch of independent rows, so that ranks can share them out. Without it, or if it
            names none, every rank works on the whole.
        settle: Called with the Settings and the attrs whenever it runs or is traced. Returns the
            attrs as those settings change them.
        core: The core's operator, if not `name`. Its fields are filled by name.
        aliases: Fields of the core that take an input or output of another name.
        constants: Fields of the core that are fixed.
    """

    def __init__(
        self,
        name: str,
        *,
        function: str,
        lead: str,
        inputs: Sequence[Input],
        attrs: Sequence[Attr] = (),
        outputs: Sequence[Output] = (),
        allocate: Callable[..., Tensors] = lambda *_: (),
        backward: Operator | None = None,
        batched: Callable[..., Collection[str]] = lambda *_: (),
        settle: Callable[[Settings, Attrs], Attrs] | None = None,
        core: str | None = None,
        aliases: Mapping[str, str] | None = None,
        constants: Mapping[str, object] | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.inputs = tuple(inputs)
        self.attrs = tuple(attrs)
        self.outputs = tuple(outputs)
        self.allocate = allocate
        self.batched = batched
        self.settle = settle
        self.lead = [spec.name for spec in inputs].index(lead)
        self.written = tuple(i for i, spec in enumerate(inputs) if spec.written)
        self.gradient = Gradient(self, backward) if backward else None

        self.core = _native.operators[core or name]
        self.constants = (*(constants or {}).values(), None)
        given = [*_names(inputs), *_names(outputs), *_names(attrs), *(constants or {})]
        wanted = [(aliases or {}).get(field, field) for field in self.core.fields]
        if unknown := set(given) - set(wanted) - {a.name for a in attrs if not a.in_core}:
            raise TypeError(f"{name}: the core has no field for {sorted(unknown)}")
        # Takes inputs + outputs + attrs + constants, whose last is the None for absent fields.
        self.core_values = itemgetter(*(given.index(n) if n in given else -1 for n in wanted))

    def check_differentiable(self, needs_grad: Sequence[bool]) -> None:
        for spec, needed in zip(self.inputs, needs_grad, strict=True):
            if not needed or spec.grad:
                continue
            if self.name.endswith("_backward"):
                raise GradientError(f"{self.function} has no second derivative")
            why = "is written in place" if spec.written else "has no gradient here"
            raise GradientError(
                f"{self.function}: {spec.name} {why}, so it must not require a gradient, "
                "got a tensor that does"
            )


def _names(specs: Sequence[Input | Output | Attr]) -> list[str]:
    return [spec.name for spec in specs]


class Gradient:
    """How the values of a forward call become the arguments of its backward operator."""

    def __init__(self, forward: Operator, backward: Operator) -> None:
        self.operator = backward
        values = _names(forward.inputs) + _names(forward.outputs)
        grads = [f"grad_{name}" for name in _names(forward.outputs)]
        saved = [name for name in _names(backward.inputs) if name not in grads]
        results = _names(backward.outputs)

        self._saved = [values.index(name) for name in saved]
        self._inputs = [(saved + grads).index(name) for name in _names(backward.inputs)]
        self._attrs = [_names(forward.attrs).index(name) for name in _names(backward.attrs)]
        self._results = [
            results.index(f"grad_{spec.name}") if spec.grad else None for spec in forward.inputs
        ]
        # The outputs whose gradient must be made up as zeros if nothing used them.
        required = {spec.name for spec in backward.inputs if not spec.optional}
        self.required = tuple(i for i, name in enumerate(grads) if name in required)

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        values = inputs + outputs
        return tuple([values[i] for i in self._saved])

    def run(
        self,
        call: Callable[[Operator, Tensors, Attrs], Tensors],
        saved: Tensors,
        output_grads: Tensors,
        attrs: Attrs,
    ) -> Tensors:
        """Returns a gradient, or None, for each forward input."""
        values = saved + output_grads
        inputs = tuple([values[i] for i in self._inputs])
        results = call(self.operator, inputs, tuple([attrs[i] for i in self._attrs]))
        return tuple([None if i is None else results[i] for i in self._results])


def accumulator(dtype: str) -> str:
    """The dtype of sums and recurrent states beside inputs of `dtype`."""
    return "float64" if dtype == "float64" else "float32"
