"""The language in which ops/ declares operators, and from which the shims register them."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from polykern import _native
from polykern._allocation import compile_allocation
from polykern._dispatch import compile_call

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
Tensors: TypeAlias = tuple[Any, ...]  # None where an optional one is absent.
Attrs: TypeAlias = tuple[Any, ...]
Call: TypeAlias = Any  # An operator's `Arguments`: a named tuple of its inputs and attrs.


class GradientError(ValueError, RuntimeError):
    """A gradient was asked of an argument that has none. Frameworks raise RuntimeError for this."""


class Settings(Protocol):
    """What the user has asked of the framework as a whole."""

    def wants_determinism(self) -> bool: ...


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool
    grad: bool
    written: bool
    # "policy" follows amp.policy, and "float32" is cast to that. Without a role it is left alone.
    autocast: Literal["policy", "float32", None]


@dataclass(frozen=True)
class Output:
    name: str
    grad: bool


@dataclass(frozen=True)
class Attr:
    name: str
    type: str  # "bool", "float" or "int", with "?" if it may be None.
    default: object  # It is required if this is `...`.


class _Field(NamedTuple):
    type: str
    optional: bool
    written: bool
    default: object


class Operator:
    """One operator of the core, as the frameworks see it.

    It names the core's fields that it takes and returns, in their order and with spaces between
    them. Their types, defaults, shapes and dtypes come from the core's declaration. `call` takes
    the inputs and attrs by name, and returns the outputs. An input that is left out is None.

    Args:
        name: Its name in each framework.
        inputs: The tensors that it takes. One that the core writes is updated in place.
        function: The public function that errors and `amp.policy` name it by, if not `name`.
        core: The core's operator, if not `name`.
        lead: The input whose library and device decide where it runs, if not the first.
        backward: Its gradient, matched by name. That operator reads any of this one's inputs,
            outputs and attrs, and `grad_<output>`. It returns `grad_<input>`.
        shared_grads: For an input, another whose gradient it takes where its own is None.
        autocast: The inputs that follow `amp.policy`.
        float32: The inputs that autocast turns to float32.
        required: Inputs and attrs that it needs, though the core does not.
        read_only: Inputs that it never writes, though the core may.
        dtype: The input or attr that gives an output's dtype, where the core leaves that to its
            caller. An attr is a place in `DTYPES`. Without one, the dtype is float32.
        batched: Names the inputs and outputs of a call whose first axis is a batch of independent
            rows, so that ranks can share them out. If it names none, every rank does all the work.
        by_channel: Likewise gives the axis of each tensor that has independent heads or channels.
            The first that the call has decides whether it is split so.
        overrides: Gives the attrs that the framework's settings change, whenever it runs.
        aliases: Fields of the core that take an input or output of another name.
        constants: Fields of the core that are fixed.
        appended: Inputs and attrs that come last in torch's schema, so that the others keep the
            places that a release gave them.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: str,
        attrs: str = "",
        outputs: str = "",
        function: str | None = None,
        core: str | None = None,
        lead: str | None = None,
        backward: Operator | None = None,
        shared_grads: Mapping[str, str] | None = None,
        autocast: str = "",
        float32: str = "",
        required: str = "",
        read_only: str = "",
        dtype: str | None = None,
        batched: Callable[[Call], Collection[str]] = lambda _: (),
        by_channel: Callable[[Call], Mapping[str, int]] = lambda _: {},
        overrides: Callable[[Settings], Mapping[str, object]] | None = None,
        aliases: Mapping[str, str] | None = None,
        constants: Mapping[str, object] | None = None,
        appended: str = "",
    ) -> None:
        self.name = name
        self.function = function or name
        self.core = _native.operators[core or name]
        self.batched = batched
        self.by_channel = by_channel
        self.overrides = overrides
        constants = constants or {}
        fields = dict(zip(self.core.fields, map(_Field._make, self.core.kinds), strict=True))
        sources = {field: (aliases or {}).get(field, field) for field in fields}
        given = [*inputs.split(), *outputs.split(), *attrs.split(), *constants]
        if unknown := set(given) - set(sources.values()) - {dtype}:
            raise TypeError(f"{name}: the core has no field for {sorted(unknown)}")
        grads = _names((*backward.inputs, *backward.outputs)) if backward else []

        def input_named(name: str) -> Input:
            filled = [fields[field] for field, source in sources.items() if source == name]
            role: Literal["policy", None] = "policy" if name in autocast.split() else None
            return Input(
                name,
                optional=all(field.optional for field in filled) and name not in required.split(),
                grad=f"grad_{name}" in grads,
                written=any(field.written for field in filled) and name not in read_only.split(),
                autocast="float32" if name in float32.split() else role,
            )

        def attr_named(name: str) -> Attr:
            if name == dtype:
                return Attr(name, "int", ...)
            field = fields[name]
            if name in required.split():
                return Attr(name, field.type, ...)
            return Attr(name, field.type + "?" * field.optional, field.default)

        self.inputs: tuple[Input, ...] = tuple(map(input_named, inputs.split()))
        self.attrs = tuple(map(attr_named, attrs.split()))
        self.outputs: Sequence[Output] = [Output(x, f"grad_{x}" in grads) for x in outputs.split()]
        self.Arguments: Callable[..., Call] = namedtuple(  # type: ignore[misc]
            "Arguments",
            _names((*self.inputs, *self.attrs)),
            defaults=[None] * len(self.inputs) + [spec.default for spec in self.attrs],
        )
        names = _names((*self.inputs, *self.attrs))
        in_schema = [x for x in names if x not in appended.split()] + appended.split()
        self.schema_order = tuple(map(names.index, in_schema))
        self.lead = inputs.split().index(lead) if lead else 0
        self.written = tuple(i for i, spec in enumerate(self.inputs) if spec.written)
        self.gradient: Gradient | None = (
            Gradient(self, backward, shared_grads or {}) if backward else None
        )

        self.constants = (*constants.values(), None)
        # Takes inputs + outputs + attrs + constants, whose last is the None for absent fields.
        places = [given.index(source) if source in given else -1 for source in sources.values()]
        self.core_values = itemgetter(*places)
        self.call = compile_call(self)
        self.allocate = self._compile_allocation(fields, sources, constants, dtype)

    def _compile_allocation(
        self,
        fields: Mapping[str, _Field],
        sources: Mapping[str, str],
        constants: Mapping[str, object],
        dtype: str | None,
    ) -> Callable[..., Tensors]:
        parameters = _names((*self.inputs, *self.attrs))
        field_of = {source: field for field, source in sources.items()}
        outputs = [field_of[spec.name] for spec in self.outputs]
        values = {
            field: source if source in parameters else repr(constants.get(field, kind.default))
            for (field, source), kind in zip(sources.items(), fields.values(), strict=True)
            if field not in outputs
        }
        chosen = f"new.dtype({dtype})" if dtype in _names(self.inputs) else f"DTYPES[{dtype or 0}]"
        return compile_allocation(
            self.function,
            self.core.signature(),
            parameters,
            values,
            optional=[name for name, field in fields.items() if field.optional],
            outputs=outputs,
            lead=self.inputs[self.lead].name,
            chosen_dtype=chosen,
        )

    def settle(self, settings: Settings, attrs: Attrs) -> Attrs:
        """The attrs as the framework's settings change them."""
        changes = self.overrides(settings) if self.overrides else None
        if not changes:
            return attrs
        return tuple([changes.get(a.name, x) for a, x in zip(self.attrs, attrs, strict=True)])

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

    def __init__(self, forward: Operator, backward: Operator, shared: Mapping[str, str]) -> None:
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
        self._shared = [
            (results.index(f"grad_{a}"), results.index(f"grad_{b}")) for a, b in shared.items()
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
        results = list(call(self.operator, inputs, tuple([attrs[i] for i in self._attrs])))
        for own, other in self._shared:
            results[own] = results[other] if results[own] is None else results[own]
        return tuple([None if i is None else results[i] for i in self._results])
