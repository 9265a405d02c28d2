"""What the layers ask of a framework, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from polykern._allocation import DTYPES
from polykern._arguments import check_size, sequence_count, type_name, wrong_shape
from polykern._operator import Array, GradientError, Tensor
from polykern._shim import Shim
from polykern.ops.quantize import dtype_number

# A layer's state between calls. Each tensor has a row for each sequence, and is updated in place.
Cache: TypeAlias = dict[str, Tensor]

# The published models draw their weights with this standard deviation.
INITIAL_SCALE = 0.02


class Layer:
    """A framework's face derives from this and its own module class, and fills in the methods."""

    _shim: Shim
    parameters: Callable[[], Iterable[Tensor]]
    training: bool

    def _face(self) -> Any:
        """The framework's `nn` module, from which sublayers come."""
        raise NotImplementedError

    def _parameter(self, values: Array, float32: bool = False) -> Tensor:
        """In the default dtype, unless it is `float32`."""
        raise NotImplementedError

    def _random_parameter(self, *shape: int) -> Tensor:
        raise NotImplementedError

    def _add_buffer(self, name: str, values: Array) -> None:
        raise NotImplementedError

    def _linear(
        self, inputs: int, outputs: int, bias: bool = False, values: Array | None = None
    ) -> Any:
        """Its weight is `[outputs,inputs]`, and random without `values`. Its bias is zero."""
        raise NotImplementedError

    def _sequence(self, *layers: Any) -> Any:
        raise NotImplementedError

    def _seed(self) -> int:
        """From the framework's generator."""
        raise NotImplementedError

    def _matrix(self, inputs: int, outputs: int, values: Array | None) -> Tensor:
        return (
            self._random_parameter(outputs, inputs) if values is None else self._parameter(values)
        )

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self._seed())

    def _check_sizes(self, **sizes: Any) -> None:
        for name, size in sizes.items():
            check_size(self._title(), name, size, 1, 2**31 - 1)

    def _title(self) -> str:
        return type(self).__name__

    def _check_input(self, x: Tensor, width: int) -> None:
        name, shim = self._title(), self._shim
        shape: Any = getattr(x, "shape", ())
        if not isinstance(x, shim.tensor_types):
            raise TypeError(f"{name}: x must be {shim.kind}, got {type_name(x)}")
        if len(shape) not in (2, 3) or shape[-1] != width:
            raise wrong_shape(name, "x", f"[B,T,{width}], or [total,{width}] with cu_seqlens", x)

    def _check_cache(
        self, cache: Cache, keys: Iterable[str], x: Tensor, cu_seqlens: Tensor
    ) -> None:
        name, shim = self._title(), self._shim
        if not isinstance(cache, dict) or set(cache) != set(keys):
            got = list(cache) if isinstance(cache, dict) else type_name(cache)
            raise ValueError(f"{name}: cache must come from this layer's new_cache, got {got}")
        count = sequence_count(name, x.shape[0], cu_seqlens)
        for tensor in cache.values():
            if count >= 0 and tensor.shape[0] not in (count, -1):
                raise ValueError(
                    f"{name}: cache must have a row for each of the {count} sequences, "
                    f"got {tensor.shape[0]}"
                )
        if shim.is_traced() or not shim.is_grad_enabled():
            return
        if any(map(shim.needs_grad, (x, *self.parameters()))):
            raise GradientError(f"{name}: cache has no gradient, so use it under no_grad")

    def _zeros(self, shape: Sequence[int], dtype: Any, beside: Tensor) -> Tensor:
        """For a cache. Its dtype is that of `beside` if `dtype` is None."""
        shim = self._shim
        check_size(self._title(), "batch_size", shape[0], 0, 2**31 - 1)
        if dtype != "int32":
            dtype = DTYPES[dtype_number(self._title(), dtype or shim.dtype(beside))]
        return shim.zeros(shape, dtype, beside)

    def _state_dtype(self, beside: Tensor) -> str:
        return "float64" if self._shim.dtype(beside) == "float64" else "float32"

    def _heads(self, x: Tensor, size: int) -> Tensor:
        return x.reshape([*self._shim.sizes(x)[:-1], x.shape[-1] // size, size])

    def _merged(self, x: Tensor) -> Tensor:
        return self._shim.flatten(x, len(x.shape) - 2, len(x.shape) - 1)
