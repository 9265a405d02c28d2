"""These tests reach the kernels through torch, which has every dtype on every device."""

import pytest

from helpers.guarded import GuardedDriver
from helpers.guarded_fixture import memory  # noqa: F401


@pytest.fixture
def driver(device, memory):  # noqa: F811
    return GuardedDriver(device, memory)
