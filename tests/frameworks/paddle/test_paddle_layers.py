import paddle
import pytest

from helpers import layers
from helpers.paddle_graphs import Calling, predictor, save
from polykern._check.drivers import PaddleDriver

DRIVER = PaddleDriver()


@pytest.mark.parametrize("name", layers.MIXERS)
def test_sequences_stay_apart(name):
    layers.check_sequences_stay_apart(name, DRIVER)


@pytest.mark.parametrize("full_graph", [None, True, False])
@pytest.mark.parametrize("name", layers.MIXERS)
def test_decoding_equals_one_pass(name, full_graph):
    def wrap(layer):
        def call(x, valid, cache):
            return layer(x, valid=valid, cache=cache)

        return layer if full_graph is None else paddle.jit.to_static(call, full_graph=full_graph)

    layers.check_decoding(name, DRIVER, wrap)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("name", layers.LAYERS)
def test_to_static_changes_nothing(name, full_graph):
    eager, static = layers.build(name, DRIVER), layers.build(name, DRIVER)
    spec = [paddle.static.InputSpec([None, None, layers.WIDTH])] if full_graph else None
    static = paddle.jit.to_static(static, input_spec=spec, full_graph=full_graph)
    for sizes in ((2, 9), (3, 20), (1, 1)):
        got = layers.results_and_gradients(static, DRIVER, sizes=sizes)
        for key, expected in layers.results_and_gradients(eager, DRIVER, sizes=sizes).items():
            layers.assert_close(got[key], expected)


@pytest.mark.parametrize("name", layers.MIXERS)
def test_one_graph_may_decode_several_steps(name):
    def repeat(x, cache):
        return paddle.concat([layer(x, cache=cache) for _ in range(3)], 1)

    layer, x = layers.build(name, DRIVER), layers.tokens(DRIVER, 2, 2)
    with paddle.no_grad():
        got = paddle.jit.to_static(repeat, full_graph=True)(x, layer.new_cache(2, 6))
    layers.assert_close(got.numpy(), layer(x.tile([1, 3, 1])).numpy())


@pytest.mark.parametrize("name", layers.MIXERS)
def test_a_saved_layer_decodes_from_a_cache_in_its_buffers(name, tmp_path):
    layer, x = layers.build(name, DRIVER), layers.tokens(DRIVER, 2, 9)
    cache = layer.new_cache(2, 9)
    model = Calling(
        lambda self, x: self.layer(x, cache={key: getattr(self, key) for key in cache}), **cache
    )
    model.layer = layer
    save(model, tmp_path / "model", [x])
    served = predictor(tmp_path / "model")
    steps = [served(part)[0] for part in x.split([6, 1, 1, 1], 1)]
    layers.assert_close(paddle.concat(steps, 1).numpy(), layer(x).numpy())
