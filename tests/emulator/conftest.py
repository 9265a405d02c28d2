"""These tests need a module from this folder's CMakeLists.txt. `ci/hip.sh` runs them."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from helpers.guarded import GuardedDriver
from helpers.guarded_fixture import memory  # noqa: F401
from polykern import _native
from polykern.ops import OPERATORS

ROCM = 10  # DLPack's device type.
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class AsRocm:
    """The shim that the bindings see, for which torch's CPU tensors are on an AMD card."""

    def __init__(self, shim):
        self.shim = shim

    def export(self, boxed):
        capsule = torch.utils.dlpack.to_dlpack(boxed.tensor.detach())
        device_type = capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_int32.from_address(device_type).value = ROCM
        return capsule

    def stream(self, boxed):
        return 0

    def empty(self, shape, dtype, boxed):
        return box(self.shim.empty(shape, dtype, boxed.tensor))


def box(value):
    """Hides a tensor's type, by which the bindings would find the real device."""
    return SimpleNamespace(tensor=value) if torch.is_tensor(value) else value


def on_emulator(function):
    return lambda shim, values, kernel: function(AsRocm(shim), tuple(map(box, values)), kernel)


@pytest.fixture
def driver(memory, monkeypatch):  # noqa: F811
    assert [gpu.name for gpu in _native.info().gpus] == ["emulator"]
    for op in OPERATORS:
        core = SimpleNamespace(run=on_emulator(op.core.run), explain=on_emulator(op.core.explain))
        monkeypatch.setattr(op, "core", core)
    return GuardedDriver("cpu", memory)
