"""Moves tokens between rows, in shapes that don't depend on the data."""

from __future__ import annotations

from polykern._operator import Tensor
from polykern._shim import Shim
from polykern.ops.causal_conv1d import causal_conv1d
from polykern.ops.moe import moe_combine


def take_rows(shim: Shim, x: Tensor, rows: Tensor, kept: Tensor) -> Tensor:
    """`x[rows]` where `kept`, and otherwise zeros. The rows that are kept must be distinct."""
    rows = (rows + 1) * shim.cast(kept, "int64") - 1
    taken = moe_combine(x, None, rows.flatten().unsqueeze(1))
    return taken.reshape([*shim.sizes(rows), x.shape[1]])


class LeftAligned:
    """Gives each sequence of a padded or packed batch a row, in which it comes first."""

    def __init__(self, shim: Shim, x: Tensor, cu_seqlens: Tensor, valid: Tensor) -> None:
        self._shim, self._sizes = shim, shim.sizes(x)
        # This finds the tokens that are in a sequence, and raises the usual errors for bad indices.
        ones = shim.library.ones_like(shim.cast(x[..., :1], "float32"))
        one = shim.zeros((1, 1), "float32", x) + 1
        self._inside = causal_conv1d(ones, one, cu_seqlens=cu_seqlens, valid=valid).y.flatten() > 0
        if valid is None:
            offsets = shim.cast(cu_seqlens, "int64")
            self._starts, self.counts = offsets[:-1], offsets[1:] - offsets[:-1]
            self._length = int(shim.to_host(self.counts).max(initial=0))
        else:
            bounds, self._length = shim.cast(valid, "int64"), self._sizes[1]
            self._starts = shim.arange(self._sizes[0], x) * self._length + bounds[:, 0]
            self.counts = bounds[:, 1] - bounds[:, 0]

    def gather(self, x: Tensor) -> Tensor:
        shim = self._shim
        steps = shim.arange(self._length, x).unsqueeze(0)
        rows, kept = self._starts.unsqueeze(1) + steps, steps < self.counts.unsqueeze(1)
        return take_rows(shim, shim.flatten(x, 0, len(x.shape) - 2), rows, kept)

    def restore(self, y: Tensor) -> Tensor:
        shim = self._shim
        tokens = shim.arange(shim.sizes(self._inside)[0], y)
        sequence = (shim.library.searchsorted(self._starts, tokens, right=True) - 1).clip(0)
        rows = sequence * self._length + tokens - self._starts[sequence]
        restored = take_rows(shim, shim.flatten(y, 0, 1), rows, self._inside)
        return restored.reshape([*self._sizes[:-1], y.shape[2]])
