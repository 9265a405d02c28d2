"""torch tensors that show stray reads, stray writes and missing writes."""

import itertools
import math
from contextlib import ExitStack, contextmanager

import torch

from helpers.mappings import gpu_mapping, host_mapping
from polykern._check.drivers import TorchDriver


class GuardedMemory:
    """Hands out poisoned tensors between poisoned bands. Floats are NaN and integers are huge."""

    def __init__(self, guard_bytes):
        self.guard_bytes = guard_bytes
        self.blocks = []
        self.edge, self.mappings = None, ExitStack()

    @contextmanager
    def at_edge(self, edge):
        """Tensors made in the block touch the "start" or "end" of mapped memory, and end with it.

        Bands hide a read whose value is discarded. There it faults.
        """
        self.assert_intact()
        self.blocks, self.edge = [], edge
        with self.mappings:
            try:
                yield
                self.assert_intact()
            finally:
                self.blocks, self.edge = [], None

    def empty(self, shape, dtype, device):
        poison = 0xFF if dtype.is_floating_point else 0x7F
        size = math.prod(shape) * dtype.itemsize
        if self.edge and size:
            mapping = host_mapping if torch.device(device).type == "cpu" else gpu_mapping
            block = mapping(size, self.mappings)
            first = 0 if self.edge == "start" else len(block) - size
        else:
            block = torch.empty(size + 2 * self.guard_bytes, dtype=torch.uint8, device=device)
            first = self.guard_bytes
        self.blocks.append((block.fill_(poison), first, size, poison))
        # Not a view, which autograd would treat differently from a real output.
        tensor = torch.empty(0, dtype=dtype, device=device)
        return tensor.set_(block.untyped_storage(), first // dtype.itemsize, tuple(shape))

    def assert_intact(self):
        for block, first, size, poison in self.blocks:
            bands = torch.cat([block[:first], block[first + size :]])
            assert (bands == poison).all(), "something wrote outside a tensor"


def contiguous(empty, shape):
    return empty(shape)


def from_element_one(empty, shape):
    return empty((math.prod(shape) + 1,))[1:].view(shape)


def transposed(empty, shape):
    order = [*range(len(shape))]
    if len(shape) > 2:
        order[-3], order[-2] = order[-2], order[-3]
    return empty([shape[axis] for axis in order]).permute(order)


def axes_reversed(empty, shape):
    return empty(shape[::-1]).permute([*reversed(range(len(shape)))])


def slice_of_packed(empty, shape):
    return empty((*shape[:-1], 3, shape[-1]))[..., 1, :] if shape else empty((3,))[1]


def every_other(empty, shape):
    return empty((*shape, 2))[..., 1]


def stacks_transposed(empty, shape):
    """As GPT-OSS stores its experts."""
    return empty((shape[0], shape[2], shape[1])).mT if len(shape) == 3 else empty(shape)


LAYOUTS = [from_element_one, transposed, axes_reversed, slice_of_packed, every_other]


class GuardedDriver(TorchDriver):
    """Lays each tensor out in the next of `layouts`, with poison in all the gaps."""

    def __init__(self, device, memory, layouts=(contiguous,)):
        super().__init__(device)
        self.memory = memory
        self.layouts = itertools.cycle(layouts)

    def tensor(self, array, dtype, needs_grad=False):
        values = super().tensor(array, dtype)
        tensor = next(self.layouts)(
            lambda shape: self.memory.empty(shape, values.dtype, self.device), tuple(values.shape)
        )
        return tensor.copy_(values).detach().requires_grad_(needs_grad)
