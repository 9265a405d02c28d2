"""Puts operators into the graphs that `paddle.jit.to_static` builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import count
from operator import add
from typing import Any

import paddle
from paddle.jit.dy2static.py_layer import StaticPyLayerContext
from paddle.static import MetaTensor

from polykern._allocation import Allocator
from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim
from polykern._tape import Tape, as_sequence, compact, expand, present, replace

_serial_numbers = count()


def dtype_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2].lower()


class _Unknown:
    """A size that is known only at run time, as is anything computed from it."""

    def _absorb(self, other: object) -> _Unknown:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = _absorb

    def __repr__(self) -> str:
        return "-1"


class _Layout:
    def __init__(self, shape: Sequence[Any], dtype: str) -> None:
        self.shape = [_Unknown() if size == -1 else size for size in shape]
        self.dtype = dtype

    def meta(self) -> Any:
        shape = [-1 if isinstance(size, _Unknown) else size for size in self.shape]
        return MetaTensor(shape=shape, dtype=getattr(paddle, self.dtype))


class _LayoutAllocator(Allocator):
    def dtype(self, tensor: _Layout) -> str:
        return tensor.dtype

    def like(self, tensor: _Layout) -> _Layout:
        return tensor

    laid_out_like = like

    def empty(self, shape: Sequence[int], dtype: str, beside: _Layout) -> _Layout:
        return _Layout(shape, dtype)


def _result_layouts(op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
    """Those of the outputs, and then of the new values of the written inputs."""
    layouts = [None if x is None else _Layout(x.shape, dtype_name(x.dtype)) for x in inputs]
    return (*op.allocate(_LayoutAllocator(), *layouts, *attrs), *(layouts[i] for i in op.written))


def _with_arity(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
    """Paddle wants one named parameter for each tensor, and reads them off the code object."""
    names = ", ".join(f"x{i}" for i in range(arity))
    wrapper: Callable[..., Any] = eval(f"lambda {names}: function({names})", {"function": function})
    return wrapper


@cache
def _graph_operator(
    shim: Shim, op: Operator, attrs: Attrs, given: tuple[bool, ...], results: int
) -> Callable[..., Any]:
    def unwrap(values: list[Any]) -> Any:
        return values[0] if results == 1 else tuple(values)

    def infer(*metas: Any) -> Any:
        layouts = _result_layouts(op, expand(metas, given), attrs)
        return unwrap([layout.meta() for layout in compact(layouts)])

    def run(*tensors: Tensor) -> Any:
        inputs = expand(tensors, given)
        # The graph orders writes only if it does them itself, so it is handed the new values.
        copies = [None if inputs[i] is None else inputs[i].clone() for i in op.written]
        outputs = shim.launch(op, replace(inputs, op.written, copies), attrs)
        return unwrap(compact([*outputs, *copies]))

    arity = sum(given)
    registered: Callable[..., Any] = paddle.static.register_op(
        _with_arity(run, arity),
        name=f"polykern_{op.name}_{next(_serial_numbers)}",
        infer_meta=_with_arity(infer, arity),
        input_names=[f"x{i}" for i in range(arity)],
        output_names=[f"y{i}" for i in range(results)],
    )
    return registered


def _append(shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
    """Returns the outputs, and then the new values of the written inputs."""
    made = present(_result_layouts(op, inputs, attrs))
    operator = _graph_operator(shim, op, attrs, tuple(present(inputs)), sum(made))
    return expand(as_sequence(operator(*compact(inputs))), made)


def _is_empty(tensor: Tensor) -> bool:
    return 0 in tensor.shape and -1 not in tensor.shape


def _remake_if_empty(tensor: Tensor) -> Tensor:
    """A graph's PyLayer loses the empty tensors that pass in or out of it."""
    return paddle.zeros(tensor.shape, tensor.dtype) if _is_empty(tensor) else tensor


def _append_with_gradient(
    shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs, needs_grad: list[bool]
) -> Tensors:
    # A registered operator alone would silently drop gradients.
    tape, context = Tape(op, attrs, needs_grad), StaticPyLayerContext()
    made = present(_result_layouts(op, inputs, attrs))
    # A graph's PyLayer takes a value once, however many arguments it is passed as.
    uses: dict[int, list[int]] = {}
    for i, tensor in enumerate(inputs):
        if tensor is not None:
            first = next((j for j in uses if inputs[j].is_same(tensor)), i)
            uses.setdefault(first, []).append(i)

    def forward(*_: Tensor) -> list[Tensor]:
        results = _append(shim, op, inputs, attrs)
        if saved := tape.record(inputs, results[: len(op.outputs)]):
            context.save_for_backward(*saved)
        return compact(results)

    def backward(*result_grads: Tensor) -> list[Tensor]:
        output_grads = expand(result_grads, made)
        grads = tape.backward(
            lambda *call: _append(shim, *call),
            [_remake_if_empty(tensor) for tensor in context.saved_tensor()],
            [_remake_if_empty(output_grads[i]) for i in tape.tracked_outputs],
        )
        return [reduce(add, [grads[i] for i in uses[j]]) if needs_grad[j] else None for j in uses]

    attached = paddle.static.nn.static_pylayer(forward, [inputs[j] for j in uses], backward)
    results = list(expand(as_sequence(attached), made))
    for i, result in enumerate(results):
        if result is None:
            continue
        result.stop_gradient = i not in tape.tracked_outputs
        results[i] = _remake_if_empty(result)
        if _is_empty(result) and not result.stop_gradient:
            results[i] += sum(inputs[j].sum().astype(result.dtype) for j in tape.tracked_inputs)
    return tuple(results)


def _refuse_saving(op: Operator) -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save" and frame.f_globals["__name__"] == "paddle.jit.api":
            raise NotImplementedError(
                f"{op.function}: paddle.jit.save can't store polykern's operators yet, because "
                "they are registered from Python. Save the layer's state_dict instead."
            )
        frame = frame.f_back


def in_graph(tensor: Tensor) -> Tensor:
    """An eager tensor that the traced function holds becomes a value of the graph."""
    return paddle.jit.dy2static.convert_operators.convert_load(tensor)


def call_in_graph(shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
    _refuse_saving(op)
    for attr, value in zip(op.attrs, attrs, strict=True):
        if isinstance(value, shim.tensor_types):
            raise TypeError(
                f"{op.function}: {attr.name} must be a Python {attr.type.rstrip('?')} under "
                "to_static, got a value that is known only at run time"
            )
    inputs = tuple(None if tensor is None else in_graph(tensor) for tensor in inputs)

    needs_grad = [tensor is not None and not tensor.stop_gradient for tensor in inputs]
    if any(needs_grad) and paddle.is_grad_enabled():
        results = _append_with_gradient(shim, op, inputs, attrs, needs_grad)
    else:
        results = _append(shim, op, inputs, attrs)
    for index, value in zip(op.written, results[len(op.outputs) :], strict=True):
        if value is not None:
            paddle.assign(value, inputs[index])
    return results[: len(op.outputs)]
