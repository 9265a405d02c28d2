"""What every library's shim shares: checking types, autocast, and launching on real tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from polykern import _kernel_choice
from polykern._allocation import Allocator
from polykern._arguments import type_name
from polykern._autocast import HALVES, target_dtype
from polykern._operator import Array, Attrs, Operator, Tensor, Tensors


class Shim(Allocator, ABC):
    """Runs operators on one library's tensors."""

    kind: str  # As in "a torch tensor".
    library: Any  # Its module, for the few functions that all five spell alike.
    tensor_types: tuple[type, ...]
    calls_rocm_cuda = False  # Whether its DLPack labels an AMD card's tensors as CUDA's.

    @abstractmethod
    def call(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Runs `op` as the library's own operators run: with autocast, autograd and tracing."""

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor: ...

    def like(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, self.dtype(tensor), tensor)

    def laid_out_like(self, tensor: Tensor) -> Tensor:
        """Serves libraries with `stride()` and `permute`. The others have this built in."""
        shape, strides = tensor.shape, tensor.stride()
        # Axes of size 1 and broadcast ones say nothing about the layout, and keep their places.
        telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
        by_stride = iter(sorted(telling, key=lambda axis: -strides[axis]))
        order = [next(by_stride) if axis in telling else axis for axis in range(len(shape))]
        if order == sorted(order):
            return self.like(tensor)
        stored = self.empty([shape[axis] for axis in order], self.dtype(tensor), tensor)
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    @abstractmethod
    def to_host(self, tensor: Tensor) -> Array:
        """Waits for the values. Only drop-ins whose shapes depend on them may do this."""

    @abstractmethod
    def from_host(self, array: Array, beside: Tensor) -> Tensor: ...

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    @abstractmethod
    def random_seed(self, beside: Tensor) -> Tensor:
        """One int64 from the library's own generator, on the device of `beside`."""

    def sizes(self, tensor: Tensor) -> list[Any]:
        """Its shape as `reshape` takes it, also in a graph whose sizes are not known yet."""
        return list(tensor.shape)

    def flatten(self, tensor: Tensor, first: int, last: int) -> Tensor:
        """Merges those axes and all between. Unlike `reshape`, it needs no known sizes."""
        return tensor.flatten(first, last)

    def transposed(self, tensor: Tensor) -> Tensor:
        """A view of a tensor of three axes, with the last two swapped."""
        return tensor.permute(0, 2, 1)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def zeros(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return self.library.zeros_like(self.empty(shape, dtype, beside))

    def arange(self, count: Any, beside: Tensor) -> Tensor:
        return self.library.arange(count, dtype=self.library.int64, device=beside.device)

    def assign(self, target: Tensor, new: Tensor) -> None:
        """Overwrites `target`, outside autograd."""
        target.copy_(new.detach())

    def has_views(self) -> bool:
        """Whether a write to a slice or a transpose reaches the whole."""
        return True

    def is_traced(self) -> bool:
        """Whether a graph is being built that can't call `to_host`."""
        return False

    def softplus(self, tensor: Tensor) -> Tensor:
        return self.library.nn.functional.softplus(tensor)

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(getattr(tensor, "requires_grad", False))

    def is_grad_enabled(self) -> bool:
        return bool(self.library.is_grad_enabled())

    def wants_determinism(self) -> bool:
        return False

    def export(self, tensor: Tensor) -> object:
        """A DLPack capsule. The bindings ask only for types without the C exchange API."""
        return tensor.__dlpack__()

    def stream(self, tensor: Tensor) -> int | None:
        """The current GPU stream, asked like `export`. With None, each call waits for its work."""
        return None

    def launch(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Allocates the outputs and runs the core, below autograd."""
        try:
            outputs = op.allocate(self, *inputs, *attrs)
        except AttributeError:  # Checked only now, which costs good calls nothing.
            self.check_types(op, inputs)
            raise
        if op.overrides:
            attrs = op.settle(self, attrs)
        values = op.core_values(inputs + outputs + attrs + op.constants)
        override = _kernel_choice.current.get()
        if override is not None and override.explanations is not None:
            kernel, declined = op.core.explain(self, values, override.kernel)
            override.explanations.append(_kernel_choice.Explanation(kernel, dict(declined)))
            return outputs
        op.core.run(self, values, None if override is None else override.kernel)
        for index in op.written:
            if inputs[index] is not None:
                self.mark_written(inputs[index])
        return outputs

    def mark_written(self, tensor: Tensor) -> None:
        """Tells autograd, where it keeps count, that a tensor has changed."""

    def check_types(self, op: Operator, inputs: Tensors) -> None:
        for spec, tensor in zip(op.inputs, inputs, strict=True):
            if not isinstance(tensor, self.tensor_types) and not (tensor is None and spec.optional):
                raise TypeError(
                    f"{op.function}: {spec.name} must be {self.kind} like "
                    f"{op.inputs[op.lead].name}, got {type_name(tensor)}"
                )

    def autocast(self, op: Operator, inputs: Tensors, half: str) -> Tensors:
        """Applies amp.policy, under autocast to `half`."""
        if half not in HALVES:
            return inputs
        cast = []
        for spec, tensor in zip(op.inputs, inputs, strict=True):
            target = None if spec.written else target_dtype(op.function, spec.autocast, half)
            if tensor is not None and target is not None:
                dtype = self.dtype(tensor)
                if dtype != target and dtype in ("float32", *HALVES):
                    tensor = self.cast(tensor, target)
            cast.append(tensor)
        return tuple(cast)
