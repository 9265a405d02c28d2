import subprocess

import numpy as np
import oneflow as flow
import pytest

import polykern as pk
import polykern.oneflow
from helpers import layers
from helpers.common import EVERYWHERE, arguments_of
from helpers.oneflow_graphs import Calling, Graph, graph_cases, misses_in_a_graph
from polykern._check.compare import measure, misses
from polykern._check.drivers import OneFlowDriver
from polykern.oneflow import _adapter, _shim

DRIVER = OneFlowDriver()


@pytest.mark.parametrize("case", graph_cases(), ids=str)
def test_cases(case):
    assert not misses_in_a_graph(case, DRIVER)


@pytest.mark.parametrize(
    "case", [x for x in graph_cases() if x.family.differentiable][::3], ids=str
)
def test_cases_under_activation_checkpointing(case):
    assert not misses_in_a_graph(case, DRIVER, checkpointing=True)


def test_the_built_in_trains_as_it_does_eagerly():
    def mix(module, x):
        return [flow._C.wkv(2, 6, 4, module.w, module.u, x, x).square().sum()]

    eager, traced = (Calling(mix, {name: flow.zeros(4) for name in "wu"}) for _ in range(2))
    graph, optimiser = Graph(traced, 0.1), flow.optim.SGD(eager.parameters(), 0.1)
    for _ in range(3):
        (loss,) = eager(x := flow.randn(2, 6, 4))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        layers.assert_close(graph(x)[0].numpy(), loss.numpy())
    layers.assert_close(traced.u.numpy(), eager.u.numpy())


def test_checkpointing_runs_the_call_again_with_the_same_dropout():
    def attend(module, q):
        out = pk.attention(q, q, module.v * 1, dropout=0.5)
        return [out.sin().sum(), (out * out.cos()).sum()]

    start = flow.randn(1, 9, 2, 4)
    module = Calling(attend, {"v": start.clone()})
    graph = Graph(module, 1.0, checkpointing=True)
    for _ in range(2):
        before = module.v.numpy().copy()
        _, expected = graph(flow.randn(1, 9, 2, 4))
        # The result is linear in v, so this holds only if both passes drop the same weights.
        layers.assert_close(((before - module.v.numpy()) * before).sum(), expected.numpy())
    calls = [x for x in graph._full_job_proto.net.op if x.user_conf.op_type_name == "polykern"]
    assert len(calls) == 3


def test_gradients_accumulate_over_micro_batches():
    def mix(module, x):
        return [pk.wkv(module.w, module.w, x, x).y.square().mean()]

    modules, x = [Calling(mix, {"w": flow.zeros(4)}) for _ in range(2)], flow.randn(4, 6, 4)
    whole, in_parts = (Graph(module, 1.0) for module in modules)
    in_parts.config.set_gradient_accumulation_steps(2)
    whole(x), in_parts(x)
    assert modules[0].w.numpy().any()
    layers.assert_close(modules[1].w.numpy(), modules[0].w.numpy())


def decoding(module, x):
    before = module.recent * 2
    return [before, pk.causal_conv1d_decode(x, module.weight, module.recent)]


def normalising(module, x):
    return [pk.batch_norm(x, module.mean, module.variance, training=True, channel_axis=-1)]


def rotating(module, x):
    pk.rope(module.heads, inplace=True)
    return [x + 1]


def attending(module, x):
    x = x.reshape(2, -1, 2, 4)
    return [pk.attention_decode(x, module.heads, module.values, module.lengths, k=x, v=-x)]


def with_buffers(function):
    flow.manual_seed(0)
    shapes = {"weight": (8, 4), "recent": (2, 3, 8), "mean": (8,), "variance": (8,)}
    shapes |= {"heads": (2, 9, 2, 4), "values": (2, 9, 2, 4)}
    buffers = {name: flow.rand(*shape) for name, shape in shapes.items()}
    return Calling(function, lengths=flow.tensor([1, 3]), **buffers)


@pytest.mark.parametrize("function", [decoding, normalising, rotating, attending])
def test_buffers_are_written_in_place(function):
    eager, traced = with_buffers(function), with_buffers(function)
    graph = Graph(traced)
    for _ in range(3):
        x = flow.randn(2, 5, 8)
        for got, expected in zip(
            (*graph(x), *traced.buffers()), (*eager(x), *eager.buffers()), strict=True
        ):
            layers.assert_close(got.numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: pk.rope(x[:, :, None], inplace=True), "q is written in place"),
        (
            lambda m, x: pk.causal_conv1d_decode(x, m.weight, m.recent * 1),
            "must be a module's buffer",
        ),
        (
            lambda m, x: pk.causal_conv1d_decode(m.recent * 1, m.weight, x),
            "must be a module's buffer",
        ),
        (lambda m, x: [*decoding(m, x), m.recent + 1], "must not use it again"),
        (lambda m, x: [*decoding(m, x), m.recent], "must not use it again"),
        (
            lambda m, x: [pk.causal_conv1d_decode(y, m.weight, m.recent) for y in (x, -x)],
            "use it again",
        ),
    ],
)
def test_a_write_that_the_graph_cannot_order_raises(function, message):
    with pytest.raises(NotImplementedError, match=message):
        Graph(with_buffers(function))(flow.randn(2, 5, 8))


def test_a_write_under_activation_checkpointing_raises():
    with pytest.raises(NotImplementedError, match="running_mean is written in place, which activ"):
        Graph(with_buffers(normalising), checkpointing=True)(flow.randn(2, 5, 8))


def test_wrong_arguments_raise_while_the_graph_is_built():
    for function, error, message in (
        (lambda m, x: pk.wkv(m.mean, m.mean, x, x[:1]).y, ValueError, "v must have the shape of k"),
        (lambda m, x: pk.wkv(m.mean, m.mean, x, x.double()).y, TypeError, "wkv: v must"),
    ):
        with pytest.raises(error, match=message):
            Graph(with_buffers(function))(flow.randn(2, 5, 8))


def test_a_bad_index_raises_at_the_next_step_and_the_program_lives_on():
    module = with_buffers(lambda m, x, valid: pk.wkv(m.mean, m.mean, x, x, valid=valid).y)
    graph, x, good = Graph(module), flow.randn(2, 5, 8), flow.tensor([[0, 5], [1, 3]])
    assert not graph(x, good * 2).numpy().any()
    with pytest.raises(ValueError, match="wkv: valid must"):
        graph(x, good)
    layers.assert_close(graph(x, good).numpy(), module(x, good).numpy())
    graph(x, good * 2).numpy()
    with pytest.raises(ValueError, match="wkv: valid must"):
        pk.raise_gpu_errors()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_amp_follows_the_policy_for_its_dtype(half, policy):
    policy["wkv", "float16"] = "float32"
    weights = {"w": flow.randn(8), "k": flow.randn(2, 5, 8)}
    rounded = weights["k"] if half == "float16" else weights["k"].to(flow.bfloat16)
    expected = pk.wkv(weights["w"], weights["w"], rounded, rounded).y.float().numpy()

    def mix(module):
        y = pk.wkv(module.w, module.w, module.k, module.k).y
        return [y.square().sum(), y]

    module = Calling(mix, {name: x.clone() for name, x in weights.items()})
    graph = Graph(module, 0.1)
    graph.config.enable_amp(True, dtype=getattr(flow, half))
    graph.set_grad_scaler(flow.amp.StaticGradScaler(128.0))
    np.testing.assert_array_equal(graph()[1].numpy(), expected, strict=True)
    assert 0 < abs(module.k.numpy() - weights["k"].numpy()).max() < 5


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Eager calls then go onto OneFlow's stream, and nothing may export a tensor or wait."""
    monkeypatch.setattr(_shim, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(_shim.OneFlowShim, "export", None)
    monkeypatch.setattr(_shim, "eager", None)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases_on_oneflows_own_stream(case, as_on_a_gpu):
    assert not misses(measure(case, "float32", DRIVER), "float32")


def test_errors_on_oneflows_own_stream(as_on_a_gpu):
    arguments = arguments_of("wkv-padded", DRIVER)
    with pytest.raises(ValueError, match="wkv: v must have the shape of k"):
        pk.wkv(**arguments | {"v": arguments["v"][:1]})
    pk.wkv(**arguments | {"valid": arguments["valid"] + 1000}).y.numpy()
    with pytest.raises(ValueError, match="wkv: valid must"):
        pk.wkv(**arguments)


def test_the_adapter_finds_the_function_that_gives_oneflows_cuda_stream():
    def symbols(*arguments):
        return subprocess.run(["nm", "-D", *arguments], capture_output=True, text=True).stdout

    (wanted,) = (x for x in symbols("-u", _adapter.ADAPTER.build()).split() if "cuda_stream" in x)
    assert hasattr(_adapter.load(), wanted)


@pytest.mark.parametrize("name", layers.MIXERS)
def test_layers_keep_sequences_apart(name):
    layers.check_sequences_stay_apart(name, DRIVER)


@pytest.mark.parametrize("name", layers.MIXERS)
def test_layers_decode(name):
    layers.check_decoding(name, DRIVER)


@pytest.mark.parametrize("name", layers.LAYERS)
def test_layers_train_in_a_graph(name):
    eager, module = layers.build(name, DRIVER), Calling(lambda m, x, w: [(m.layer(x) * w).sum()])
    module.layer, x = layers.build(name, DRIVER), layers.tokens(DRIVER, 2, 9)
    expected = layers.results_and_gradients(eager, DRIVER)
    Graph(module, 1.0)(x, x.flip([1]))
    for (key, before), after in zip(eager.named_parameters(), module.parameters(), strict=True):
        layers.assert_close(before.numpy() - after.numpy(), expected[key])
