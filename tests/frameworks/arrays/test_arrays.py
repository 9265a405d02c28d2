import numpy as np
import pytest

import polykern as pk
from helpers.common import EVERYWHERE, run_script
from polykern._check.compare import measure, misses
from polykern._check.drivers import CupyDriver, NumpyDriver

X = np.random.default_rng(0).normal(size=(2, 5, 3, 8)).astype(np.float32)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_numpy(case):
    assert not misses(measure(case, "float32", NumpyDriver()), "float32")


def misaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


def read_only(x):
    return np.broadcast_to(x, x.shape)


def other_byte_order(x):
    return x.astype(x.dtype.newbyteorder())


def reversed_strides(x):
    return x[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1]


@pytest.mark.parametrize("view", [misaligned, read_only, other_byte_order, reversed_strides])
def test_unusual_arrays_are_read(view):
    assert np.array_equal(pk.rope(view(X)), pk.rope(X))


@pytest.mark.parametrize("view", [misaligned, read_only, other_byte_order])
def test_arrays_that_would_need_a_copy_are_not_written(view):
    with pytest.raises(ValueError, match="rope: q is written in place, so it must be writeable"):
        pk.rope(view(X), inplace=True)


def test_negative_strides_in_place():
    assert np.array_equal(pk.rope(reversed_strides(X), inplace=True), pk.rope(X))


def test_bfloat16_from_ml_dtypes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = X.astype(bfloat16)
    y = pk.rope(x)
    assert y.dtype == bfloat16
    assert np.array_equal(y, pk.rope(x.astype(np.float32)).astype(bfloat16))


def test_arrays_that_are_not_numbers():
    with pytest.raises(TypeError, match="rope: q must be a dense tensor of numbers"):
        pk.rope(X.astype(object))


def test_importing_loads_no_framework():
    script = """
        import sys, polykern, polykern.compat.paddle, polykern.compat.rwkv
        print(sorted({"torch", "paddle", "oneflow", "cupy"} & set(sys.modules)))
    """
    assert run_script(script) == "[]"


def test_the_policy_refuses_what_it_does_not_know(policy):
    assert policy["rope", "bfloat16"] == "autocast"
    with pytest.raises(ValueError, match="must be one of"):
        policy["rope", "bfloat16"] = "half"
    with pytest.raises(KeyError, match="key must be"):
        policy["rope", "float8"] = "keep"


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cupy(case, gpu):
    pytest.importorskip("cupy")
    assert not misses(measure(case, "float32", CupyDriver(gpu)), "float32")


def test_cupy_runs_on_its_current_stream(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        square = cupy.ones((4096, 4096), "float32")
        late = cupy.asarray(X) + (square @ square @ square)[0, 0] * 0
        y = pk.rope(late.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3)).get()
    np.testing.assert_allclose(y, pk.rope(X), atol=1e-6)


def test_dropout_follows_the_generator():
    driver, outputs = NumpyDriver(), []
    q = driver.tensor(np.random.default_rng(0).normal(size=(1, 9, 2, 4)), "float32")
    for _ in range(2):
        np.random.seed(0)
        outputs += [driver.array(pk.attention(q, q, q, dropout=0.5)) for _ in range(2)]
    assert np.array_equal(outputs[0], outputs[2]) and not np.array_equal(outputs[0], outputs[1])
