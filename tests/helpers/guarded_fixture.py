import pytest
import torch

from helpers.guarded import GuardedMemory
from polykern.torch._shim import shim


@pytest.fixture
def memory(request, monkeypatch):
    """Guards and poisons every output and workspace."""
    memory = GuardedMemory(request.config.getoption("guard_bytes"))

    def empty(shape, dtype, beside):
        return memory.empty(shape, getattr(torch, dtype), beside.device)

    monkeypatch.setattr(shim, "empty", empty, raising=False)
    monkeypatch.setattr(shim, "like", lambda x: empty(x.shape, shim.dtype(x), x), raising=False)

    def laid_out_like(x):
        strides = torch.empty_like(x, device="meta").stride()
        tensor = empty(x.shape, shim.dtype(x), x)
        return tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), x.shape, strides)

    monkeypatch.setattr(shim, "laid_out_like", laid_out_like, raising=False)
    yield memory
    memory.assert_intact()
