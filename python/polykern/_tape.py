"""One recorded call, for frameworks whose custom functions take and return tensors only."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern import _kernel_choice
from polykern._operator import Attrs, Operator, Tensor, Tensors


class Tape:
    """Maps between an operator's full argument lists and the tensors that autograd follows.

    It keeps no tensor, since the graph holds it and would never be freed.
    """

    def __init__(self, op: Operator, attrs: Attrs, needs_grad: Sequence[bool]) -> None:
        op.check_differentiable(needs_grad)
        assert op.gradient is not None
        self._op = op
        self._gradient = op.gradient
        self._attrs = attrs
        self._override = _kernel_choice.current.get()
        self.tracked_inputs = [i for i, needed in enumerate(needs_grad) if needed]
        self.tracked_outputs: list[int] = []
        self._saved_present: list[bool] = []

    def record(self, inputs: Tensors, outputs: Tensors) -> list[Tensor]:
        """Returns the tensors to save."""
        self.tracked_outputs = [
            i for i, spec in enumerate(self._op.outputs) if spec.grad and outputs[i] is not None
        ]
        saved = self._gradient.saved(inputs, outputs)
        self._saved_present = present(saved)
        return compact(saved)

    def backward(
        self,
        call: Callable[[Operator, Tensors, Attrs], Tensors],
        saved: Sequence[Tensor],
        output_grads: Sequence[Tensor],
    ) -> Tensors:
        """Takes a gradient for each tracked output, and returns one, or None, for each input."""
        grads = replace((None,) * len(self._op.outputs), self.tracked_outputs, output_grads)
        with _kernel_choice.overriding(self._override):
            return self._gradient.run(call, expand(saved, self._saved_present), grads, self._attrs)


def present(tensors: Sequence[Tensor]) -> list[bool]:
    return [tensor is not None for tensor in tensors]


def compact(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def expand(tensors: Sequence[Tensor], is_present: Sequence[bool]) -> Tensors:
    """Undoes `compact`."""
    remaining = iter(tensors)
    return tuple([next(remaining) if there else None for there in is_present])


def replace(tensors: Tensors, places: Sequence[int], new: Sequence[Tensor]) -> Tensors:
    replacements = dict(zip(places, new, strict=True))
    return tuple([replacements.get(i, tensor) for i, tensor in enumerate(tensors)])


def as_sequence(result: Tensor) -> Sequence[Tensor]:
    return result if isinstance(result, list | tuple) else (result,)
