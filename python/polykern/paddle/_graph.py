"""Adds calls to Paddle's static graphs, as the custom operators of `native/paddle`."""

from __future__ import annotations

from collections.abc import Sequence

from polykern._description import Traced, TracedCall, refusal
from polykern._operator import Attrs, GradientError, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import compact
from polykern.paddle import _nodes, _private, _writes


def call_in_graph(shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
    for attr, value in zip(op.attrs, attrs, strict=True):
        if isinstance(value, shim.tensor_types):
            raise TypeError(
                f"{op.function}: {attr.name} must be a Python {attr.type.rstrip('?')} in a static "
                "graph, got a value that is known only at run time"
            )
    values = [None if x is None else _private.in_graph(x) for x in inputs]
    traced = [None if x is None else Traced(x.shape, shim.dtype(x)) for x in values]
    call = TracedCall(op, traced, attrs)
    # An InputSpec asks for a gradient unless it is told otherwise, even for integers.
    needs_grad = [
        x is not None and "float" in shim.dtype(x) and shim.needs_grad(x) and shim.is_grad_enabled()
        for x in values
    ]
    written = [i for i in op.written if values[i] is not None]
    if not op.outputs:  # No backward pass would meet it.
        op.check_differentiable(needs_grad)

    tracked = [x for x, needed in zip(traced, needs_grad, strict=True) if x and needed]
    first = tracked or compact(traced)
    rest = [x for x in compact(traced) if x not in first]
    results = compact([*call.outputs, *(traced[i] for i in written)])
    with_grads, backward = _differentiate(shim, call, first + rest, results, needs_grad)
    results.sort(key=lambda x: x not in with_grads)
    forward = call.describe(first + rest, results, shapes=True)

    value_of = dict(zip(traced, values, strict=True))
    for i in written:
        _writes.assign(values[i], values[i])
    counts = len(with_grads), len(results) - len(with_grads)
    lists = [value_of[x] for x in first], [value_of[x] for x in rest]
    value_of |= zip(results, _nodes.add(counts, *lists, forward, backward), strict=True)
    for i in written:
        _writes.assign(values[i], value_of[traced[i]])
    return tuple(x and value_of[x] for x in call.outputs)


def _differentiate(
    shim: Shim, call: TracedCall, inputs: list[Traced], results: list[Traced], needs: Sequence[bool]
) -> tuple[list[Traced], str]:
    """Returns the results that carry gradients, and the description of the backward call."""
    op = call.op
    if not any(needs):
        return [], ""
    try:
        op.check_differentiable(needs)
    except GradientError as error:
        # A graph that is traced for export looks like one for training, so only a run can tell.
        return [x for x in results if "float" in x.dtype], refusal(op.function, str(error))

    assert op.gradient is not None
    grads = {
        output: Traced(output.shape, output.dtype)
        for spec, output in zip(op.outputs, call.outputs, strict=True)
        if output and spec.grad
    }
    calls: list[TracedCall] = []

    def trace(backward: Operator, tensors: Tensors, attrs: Attrs) -> Tensors:
        calls.append(TracedCall(backward, tensors, backward.settle(shim, attrs)))
        return calls[0].outputs

    saved = op.gradient.saved(call.inputs, call.outputs)
    output_grads = tuple(x and grads.get(x) for x in call.outputs)
    by_input = op.gradient.run(trace, saved, output_grads, call.attrs)
    wanted: list[Tensor] = [grad for grad, needed in zip(by_input, needs, strict=True) if needed]
    given = [*inputs, *grads, *(x for x in results if x not in grads), *grads.values()]
    return list(grads), calls[0].describe(given, wanted, shapes=False)
