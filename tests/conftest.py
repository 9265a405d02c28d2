import sys
from importlib.util import find_spec

import pytest

import polykern as pk

# Our reference is transformers' own torch code, which it replaces with fla's if it can import that.
sys.modules["fla"] = None

# Folders that need another Python or another build, unless they are named. `.ci/run` runs them too.
collect_ignore = ["emulator"] + [
    f"frameworks/{x}" for x in ("paddle", "oneflow") if not find_spec(x)
]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "cuda"],
        help="test this device only, and fail if it is missing (default: all that are found)",
    )
    parser.addoption(
        "--all-architectures",
        action="store_true",
        help="sweep all of transformers' architectures, and not only a sample",
    )
    parser.addoption(
        "--guard-bytes",
        type=int,
        default=256,
        help="the band around each tensor; 0 lets compute-sanitizer see every stray access",
    )


def devices_under_test(config):
    return config.getoption("device") or ["cpu"] + ["cuda"] * bool(pk._native.info().gpus)


def pytest_generate_tests(metafunc):
    devices = devices_under_test(metafunc.config)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices)


@pytest.fixture
def gpu(request):
    if "cuda" not in devices_under_test(request.config):
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def cpu(request):
    if "cpu" not in devices_under_test(request.config):
        pytest.skip("a CPU test")
    return "cpu"


@pytest.fixture
def policy():
    before = dict(pk.amp.policy)
    yield pk.amp.policy
    pk.amp.policy.update(before)


@pytest.fixture(autouse=True)
def no_fault_is_left_on_the_gpu():
    """Or it would fail the next test instead."""
    yield
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    pk.raise_gpu_errors()
