"""Runs operators on OneFlow's global tensors, with each rank working on its share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import oneflow as flow

from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim

BROADCAST, PARTIAL_SUM = -1, -2  # Beside these, a number is the axis that is split.


class Sharing:
    """How the ranks share out one forward call and its backward.

    Each axis of the placement keeps the main input's split, if that is by batch, head or channel.
    Any other layout is first made whole on every rank.
    """

    def __init__(self, op: Operator, inputs: Tensors, attrs: Attrs) -> None:
        lead, lead_name = inputs[op.lead], op.inputs[op.lead].name
        given = {spec.name: x for spec, x in zip(op.inputs, inputs, strict=True) if x is not None}
        for name, tensor in given.items():
            if not tensor.is_global:
                raise TypeError(
                    f"{op.function}: {name} must be global like the other tensors, got a local one"
                )
        self.placement = lead.placement
        for name, tensor in given.items():
            if tensor.placement != self.placement:
                raise ValueError(
                    f"{op.function}: {name} must have the placement of {lead_name}, "
                    f"{self.placement}, got {tensor.placement}"
                )

        call, mesh = op.Arguments(*inputs, *attrs), self.placement.ranks.shape
        written = [name for name in (op.inputs[i].name for i in op.written) if name in given]
        self._splits: list[Mapping[str, int]] = [{} for _ in mesh]
        for split in (dict.fromkeys(op.batched(call), 0), op.by_channel(call)):
            axes = [(given[name], axis) for name, axis in split.items() if name in given]
            # Wrong shapes stay whole, so that every rank raises the core's error about them.
            if not axes or not all(-x.ndim <= axis < x.ndim for x, axis in axes):
                continue
            sizes = {x.shape[axis] for x, axis in axes}
            # What is written can't be moved.
            fixed = [axes[0], *((given[name], split[name]) for name in written if name in split)]
            sharing = [
                i
                for i, taken in enumerate(self._splits)
                if not taken and all(x.sbp[i] == flow.sbp.split(axis % x.ndim) for x, axis in fixed)
            ]
            # Each rank needs the key heads of its own query heads.
            if len(sizes) == 1 or not any(n % math.prod(mesh[i] for i in sharing) for n in sizes):
                self._splits = [split if i in sharing else x for i, x in enumerate(self._splits)]

        for name in written:
            if given[name].sbp != self.sbp(name, given[name].ndim):
                raise ValueError(
                    f"{op.function}: {name} is written in place, so its sbp must be "
                    f"{self.sbp(name, given[name].ndim)}, got {given[name].sbp}"
                )

    def axes(self, name: str, rank: int, is_output: bool = False) -> list[int]:
        """What each axis of the placement does with a tensor.

        An output that is not split, such as a parameter's gradient, is a sum over the ranks.
        """
        name, whole = name.removeprefix("grad_"), PARTIAL_SUM if is_output else BROADCAST
        return [x[name] % rank if name in x else whole if x else BROADCAST for x in self._splits]

    def sbp(self, name: str, rank: int, is_output: bool = False) -> tuple[object, ...]:
        wholes = {BROADCAST: flow.sbp.broadcast, PARTIAL_SUM: flow.sbp.partial_sum}
        axes = self.axes(name, rank, is_output)
        return tuple(wholes[axis] if axis < 0 else flow.sbp.split(axis) for axis in axes)

    def distribute(self, op: Operator, inputs: Tensors) -> Tensors:
        def moved(name: str, tensor: Tensor) -> Tensor:
            sbp = self.sbp(name, tensor.ndim)
            if tensor.sbp == sbp:
                return tensor
            if tensor.dtype == flow.uint8:  # OneFlow can't exchange those, and casts keep the bits.
                return moved(name, tensor.to(flow.int8)).to(flow.uint8)
            # On the CPU, OneFlow aborts if a graph sends a variable itself to another rank.
            return (flow._C.identity(tensor) if tensor.is_lazy else tensor).to_global(sbp=sbp)

        return tuple(
            None if x is None else moved(spec.name, x)
            for spec, x in zip(op.inputs, inputs, strict=True)
        )

    def launch(self, shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Runs an eager call."""
        local = tuple(None if x is None else x.to_local() for x in self.distribute(op, inputs))
        if flow.env.get_rank() in self.placement.ranks:
            outputs = shim.launch(op, local, attrs)
        else:
            outputs = op.allocate(_Bystander(shim), *inputs, *attrs)
        return tuple(
            None if x is None else x.to_global(self.placement, self.sbp(spec.name, x.ndim, True))
            for spec, x in zip(op.outputs, outputs, strict=True)
        )


class _Bystander:
    """Allocates on a rank outside the placement, which holds no data but must follow the graph."""

    def __init__(self, shim: Shim) -> None:
        self.dtype = shim.dtype

    def like(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, self.dtype(tensor), tensor)

    laid_out_like = like

    def empty(self, shape: Sequence[int], dtype: str, beside: Tensor) -> Tensor:
        return flow.empty((0,) * len(shape), dtype=getattr(flow, dtype))
