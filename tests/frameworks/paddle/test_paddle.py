import contextlib
import gc

import numpy as np
import paddle
import pytest

import polykern as pk
from helpers.common import DIFFERENTIABLE, EVERYWHERE, arguments_of
from polykern._check.compare import measure, misses
from polykern._check.drivers import PaddleDriver
from polykern.ops.attention import BACKWARD
from polykern.paddle import _shim
from polykern.paddle._saved import Saved


def wkv_inputs(batch=2, length=70):
    random = np.random.default_rng(length)
    shapes = [(8,), (8,), (batch, length, 8), (batch, length, 8)]
    return [paddle.to_tensor(random.normal(size=s), "float32", stop_gradient=False) for s in shapes]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases_eagerly(case):
    assert not misses(measure(case, "float32", PaddleDriver()), "float32")


@pytest.mark.parametrize("static", [False, True])
def test_in_place(static):
    def rotate(x):
        before = x * 1
        pk.rope(x, inplace=True)
        return before, x + 0.0 * before

    x = paddle.randn([2, 5, 3, 8])
    original, expected = x.clone(), pk.rope(x)
    results = (paddle.jit.to_static(rotate, full_graph=True) if static else rotate)(x)
    assert_close([*results, x], [original, expected, expected])


def test_views_are_read_and_written_in_place():
    qkv = paddle.randn([2, 6, 5, 8])
    q = qkv.transpose([0, 2, 1, 3])[:, :, 1:4]
    expected = pk.rope(paddle.to_tensor(qkv.numpy().transpose(0, 2, 1, 3)[:, :, 1:4]))
    assert_close([pk.rope(q)], [expected])
    pk.rope(q, inplace=True)
    assert_close([qkv.transpose([0, 2, 1, 3])[:, :, 1:4]], [expected])


def test_only_some_inputs_need_gradients():
    inputs = wkv_inputs()
    expected = paddle.grad(pk.wkv(*inputs).y.sum(), inputs)
    inputs[0].stop_gradient = inputs[3].stop_gradient = True
    pk.wkv(*inputs).y.sum().backward()
    assert inputs[0].grad is None
    assert_close([inputs[1].grad, inputs[2].grad], expected[1:3])


def test_recompute():
    from paddle.distributed.fleet.utils import recompute

    grads = []
    for wrap in (lambda f, *x: f(*x), lambda f, *x: recompute(f, *x, preserve_rng_state=False)):
        inputs = wkv_inputs()
        wrap(lambda *x: pk.wkv(*x).y, *inputs).square().sum().backward()
        grads.append([x.grad for x in inputs])
    assert_close(*grads)


def test_a_saved_input_changed_in_place_raises():
    decay, first, k, _ = wkv_inputs()
    v = paddle.randn(k.shape)
    y = pk.wkv(decay, first, k, v).y
    v.scale_(2)
    with pytest.raises(Exception, match="changed in place"):
        y.sum().backward()


def test_a_second_derivative_raises():
    inputs = wkv_inputs()
    with pytest.raises(Exception, match="has no second derivative"):
        paddle.grad(pk.wkv(*inputs).y.square().sum(), inputs, create_graph=True)


def test_errors_keep_their_types():
    decay, first, k, v = wkv_inputs()
    with pytest.raises(ValueError, match="wkv: v must have the shape of k"):
        pk.wkv(decay, first, k, v[:1])
    with pytest.raises(TypeError, match="wkv: v must be a Paddle tensor like k, got numpy"):
        pk.wkv(decay, first, k, v.numpy())
    with pytest.raises(ValueError, match="rope: cos has no gradient"):
        pk.rope(k.unsqueeze(2), cos=k, sin=v)


@contextlib.contextmanager
def autocast(dtype):
    """What paddle.amp.auto_cast sets, which it refuses to do on a CPU."""
    amp = paddle.base.core._get_amp_attrs()
    before = amp._amp_level, amp._amp_dtype
    amp._amp_level, amp._amp_dtype = paddle.base.core.AmpLevel.O1, dtype
    try:
        yield
    finally:
        amp._amp_level, amp._amp_dtype = before


def test_the_policy_decides_under_autocast(policy):
    policy["wkv", "float16"] = "float32"
    for half, expected in (("float16", paddle.float32), ("bfloat16", paddle.bfloat16)):
        arguments = arguments_of("wkv-state", PaddleDriver(), needs_grad=True)
        arguments["v"] = arguments["v"].astype(half)
        with autocast(half):
            y, state = pk.wkv(**arguments)
        y.astype("float32").sum().backward()
        assert (y.dtype, state.dtype, arguments["k"].grad.dtype) == (
            expected,
            *[paddle.float32] * 2,
        )


def test_dropout_follows_the_generator():
    driver, outputs = PaddleDriver(), []
    q = driver.tensor(np.random.default_rng(0).normal(size=(1, 9, 2, 4)), "float32")
    for _ in range(2):
        paddle.seed(0)
        outputs += [driver.array(pk.attention(q, q, q, dropout=0.5)) for _ in range(2)]
    assert np.array_equal(outputs[0], outputs[2]) and not np.array_equal(outputs[0], outputs[1])


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_cases_on_views_under_recompute_that_is_not_reentrant(case):
    from paddle.distributed.fleet.utils import recompute

    def as_view(x):
        is_tracked = paddle.is_tensor(x) and not x.stop_gradient
        return paddle.stack([-x, x], -1)[..., 1] if is_tracked and x.size else x

    def run(**arguments):
        def block():
            return case.family.run(**{name: as_view(x) for name, x in arguments.items()})

        return recompute(block, use_reentrant=False, preserve_rng_state=False)

    assert not misses(measure(case, "float32", PaddleDriver(), run), "float32")


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_a_forward_pass_without_a_backward_pass_frees_what_it_saved(case):
    def live_calls():
        gc.collect()
        return sum(type(x) is Saved for x in gc.get_objects())

    arguments, before = arguments_of(case, PaddleDriver(), needs_grad=True), live_calls()
    results = case.family.run(**arguments)
    assert live_calls() > before
    del results
    assert live_calls() == before


@pytest.mark.parametrize("flags", [{}, {"FLAGS_cudnn_deterministic": True}], ids=str)
def test_attention_follows_the_flag_for_determinism(flags, monkeypatch):
    monkeypatch.setattr(_shim, "_FLAGS", flags)  # Paddle's CPU build lacks it.
    seen, values, place = [], BACKWARD.core_values, BACKWARD.core.fields.index("deterministic")
    monkeypatch.setattr(
        BACKWARD, "core_values", lambda x: seen.append(values(x)[place]) or values(x)
    )
    q = wkv_inputs()[2][None]
    pk.attention(q, q, q).sum().backward()
    assert seen == [bool(flags)]
