import os

import pytest


@pytest.fixture
def oneflow_python():
    """OneFlow lives in an environment of its own, which `make test` sets up and names."""
    if "ONEFLOW_PYTHON" not in os.environ:
        pytest.skip("ONEFLOW_PYTHON is not set")
    return os.environ["ONEFLOW_PYTHON"]
