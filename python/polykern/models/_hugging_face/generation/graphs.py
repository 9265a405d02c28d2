"""Captures a step in a CUDA graph, and finds out beforehand whether it can be."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from polykern._operator import Tensor
from polykern.models._projections import side_streams
from polykern.torch._private import TorchDispatchMode, tree_flatten, written_by

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_one_capture_at_a_time = threading.Lock()


class PrimitiveMode(TorchDispatchMode):
    """Sees the operators that composite ones are made of, as inference mode would hide them."""

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if torch.is_inference_mode_enabled():
            with self:
                if (result := op.decompose(*arguments, **keywords or {})) is not NotImplemented:
                    return result
        return self.run(op, arguments, keywords or {})

    def run(self, op: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError


class HostWatch(PrimitiveMode):
    """Notes a call that involves the host. In a capture, it would spoil torch's state for good."""

    def __init__(self, device: torch.device, protected: Sequence[Tensor]) -> None:
        super().__init__()
        self.device = device
        self.culprit: str | None = None
        self._protected = {x.untyped_storage().data_ptr() for x in protected}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def undo_writes(self) -> None:
        """To the protected tensors."""
        for x, before in reversed(self._overwritten):
            x.copy_(before)

    def run(self, op: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        for x in written_by(op, arguments, keywords):
            if x.untyped_storage().data_ptr() in self._protected:
                self._overwritten.append((x, x.clone()))
        result = op(*arguments, **keywords)
        if not self.culprit and self._involves_host(op, arguments, result):
            self.culprit = op.overloadpacket.__name__
        return result

    def _involves_host(self, op: Any, arguments: Any, result: Any) -> bool:
        if op in _COPIES:
            return bool(arguments[op is aten.copy_.default].device != result.device)
        if op in _INDEXING:
            indices = [x for x in arguments[1] if x is not None]
            return any(x.dtype == torch.bool or x.device != arguments[0].device for x in indices)
        if op is aten.lift_fresh.default:
            return bool(result.is_cuda)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags):
            return False
        return any(getattr(x, "device", None) == self.device for x in tree_flatten(arguments)[0])


class TensorMethods(torch.overrides.TorchFunctionMode):
    """Sees to the calls that involve the host without passing the dispatcher."""

    def __init__(self, watch: HostWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if op is torch.tensor and arguments and isinstance(arguments[0], bool | int | float):
            return torch.full((), *arguments, **keywords)  # It needs no copy from the host.
        if op is torch.Tensor.tolist and arguments[0].device == self._watch.device:
            self._watch.culprit = "tolist"
        return op(*arguments, **keywords)


@cache
def _capture_streams(replayed_on: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    """cuBLAS keeps a workspace for each, which only graphs that run in turn may share."""
    return [torch.cuda.Stream(replayed_on.device) for _ in range(4)]


class CudaRecorder:
    """Each of its graphs takes over the memory of the one before, which must not run again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.current_stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def serves(self, device: torch.device) -> bool:
        return bool(self._stream == torch.cuda.current_stream(device))

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """Nothing runs until the result is called. That returns the same tensors each time."""
        graph, pool = torch.cuda.CUDAGraph(), self._graph and self._graph.pool()
        generator = torch.cuda.default_generators[self.device.index]
        main, *others = _capture_streams(self._stream)
        with _one_capture_at_a_time, torch.cuda.stream(main):
            # No other thread could draw from the generator that the capture begins with.
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            token = side_streams.set(others)
            try:
                result = step()
            finally:
                side_streams.reset(token)
                graph.capture_end()
                self._graph = graph

        def replay() -> Any:
            graph.replay()
            return result

        return replay


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}
