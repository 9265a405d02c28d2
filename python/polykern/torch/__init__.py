"""Importing this registers every operator as `torch.ops.polykern.*`."""

from polykern.torch import _library, _shim

_library.register(_shim.shim)
