"""Runs operators on OneFlow's global tensors, with each rank working on its share of the batch."""

from __future__ import annotations

from collections.abc import Sequence

import oneflow as flow

from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern._shim import Shim

_BY_BATCH = flow.sbp.split(0)


class GlobalLaunch:
    """Stands in for `Shim.launch`, for one forward call and its backward.

    The lead input's batch split is kept. Any other layout is first made whole on every rank.
    """

    def __init__(self, shim: Shim, op: Operator, inputs: Tensors, attrs: Attrs) -> None:
        self._shim = shim
        lead, lead_name = inputs[op.lead], op.inputs[op.lead].name
        given = {spec.name: x for spec, x in zip(op.inputs, inputs, strict=True) if x is not None}
        for name, tensor in given.items():
            if not tensor.is_global:
                raise TypeError(
                    f"{op.function}: {name} must be global like the other tensors, got a local one"
                )
        self._placement = lead.placement
        for name, tensor in given.items():
            if tensor.placement != self._placement:
                raise ValueError(
                    f"{op.function}: {name} must have the placement of {lead_name}, "
                    f"{self._placement}, got {tensor.placement}"
                )

        self._batched = set(op.batched(op.Arguments(*inputs, *attrs)))
        # Wrong batch sizes stay whole, so that every rank raises the core's error about them.
        agree = all(given[n].shape[:1] == lead.shape[:1] for n in self._batched & set(given))
        self._split = [bool(self._batched) and agree and sbp == _BY_BATCH for sbp in lead.sbp]
        for index in op.written:
            name = op.inputs[index].name
            if name in given and given[name].sbp != self._sbp(name, flow.sbp.broadcast):
                raise ValueError(
                    f"{op.function}: {name} is written in place, so its sbp must be "
                    f"{self._sbp(name, flow.sbp.broadcast)}, got {given[name].sbp}"
                )

    def _sbp(self, name: str, if_unbatched: object) -> tuple[object, ...]:
        shared = _BY_BATCH if name.removeprefix("grad_") in self._batched else if_unbatched
        return tuple(shared if split else flow.sbp.broadcast for split in self._split)

    def __call__(self, op: Operator, inputs: Tensors, attrs: Attrs) -> Tensors:
        local = tuple(
            None
            if x is None
            else x.to_global(sbp=self._sbp(spec.name, flow.sbp.broadcast)).to_local()
            for spec, x in zip(op.inputs, inputs, strict=True)
        )
        if flow.env.get_rank() in self._placement.ranks:
            outputs = self._shim.launch(op, local, attrs)
        else:
            outputs = op.allocate(_Bystander(self._shim), *inputs, *attrs)
        # An output without a batch axis, such as a parameter's gradient, is a sum over the batch.
        return tuple(
            None
            if x is None
            else x.to_global(self._placement, self._sbp(spec.name, flow.sbp.partial_sum))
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
