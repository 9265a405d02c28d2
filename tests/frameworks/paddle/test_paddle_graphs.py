"""`to_static`, in both of its modes, and the static graph."""

import re
from pathlib import Path

import paddle
import pytest
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

import polykern as pk
import polykern.paddle
from helpers.common import EVERYWHERE, run_python
from helpers.paddle_graphs import assert_close
from polykern._adapters import SOURCES
from polykern._check.compare import measure, misses
from polykern._check.drivers import PaddleDriver
from polykern.compat.paddle import fused_rotary_position_embedding, multiclass_nms3
from polykern.compat.rwkv import RUN_CUDA
from polykern.ops import OPERATORS


@pytest.mark.parametrize(
    ("full_graph", "dtype"), [(True, "float32"), (False, "float32"), (True, "bfloat16")]
)
@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases_under_to_static(case, full_graph, dtype):
    if dtype not in case.dtypes:
        pytest.skip("not one of its dtypes")

    def run(**arguments):
        tensors = {name: x for name, x in arguments.items() if paddle.is_tensor(x)}
        options = {name: x for name, x in arguments.items() if name not in tensors}
        function = case.family.run

        def traced(tensors):
            return function(**tensors, **options)

        return paddle.jit.to_static(traced, full_graph=full_graph)(tensors)

    assert not misses(measure(case, dtype, PaddleDriver(), run), dtype)


def test_every_operator_has_a_name_for_its_number_of_outputs():
    source = (SOURCES / "paddle" / "adapter.cpp").read_text()
    most_with, most_without = map(int, re.findall(r"kMostWith\w+ = (\d+)", source))
    for op in OPERATORS:
        if not op.name.endswith("_backward"):
            assert sum(spec.grad for spec in op.outputs) <= most_with
            assert len(op.outputs) + len(op.written) <= most_without


class Mixer(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.decay = self.create_parameter([8])
        self.first = self.create_parameter([8])
        self.key = paddle.nn.Linear(8, 8)

    def forward(self, x):
        y, state = pk.wkv(self.decay, self.first, self.key(x), x)
        y = pk.wkv(self.decay, self.first, y, x, state).y
        y = RUN_CUDA(x.shape[0], x.shape[1], 8, self.decay, self.first, y, x)
        q, _, _ = fused_rotary_position_embedding(y.unsqueeze(2))
        return pk.rope(q, rotary_dim=4)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_layer_trains_the_same_with_dynamic_shapes(full_graph):
    eager, static = Mixer(), Mixer()
    static.set_state_dict(eager.state_dict())
    spec = [paddle.static.InputSpec([None, None, 8])] if full_graph else None
    static = paddle.jit.to_static(static, input_spec=spec, full_graph=full_graph)
    for batch, length in ((2, 128), (3, 196), (1, 5)):
        x = paddle.randn([batch, length, 8])
        results = []
        for layer in (static, eager):
            layer.clear_gradients()
            y = layer(x)
            y.sin().mean().backward()
            results.append([y, *(parameter.grad for parameter in layer.parameters())])
        assert_close(*results)


@pytest.mark.parametrize("full_graph", [True, False])
def test_the_first_call_may_be_under_to_static(full_graph, tmp_path):
    script = tmp_path / "first_call.py"
    script.write_text(
        "import polykern as pk, paddle\n"
        "def f(w, k):\n"
        "    return pk.rope(pk.wkv(w, w, k, k).y.unsqueeze(2))\n"
        "w, k = paddle.randn([4]), paddle.randn([2, 9, 4])\n"
        "w.stop_gradient = False\n"
        f"paddle.jit.to_static(f, full_graph={full_graph})(w, k).sum().backward()\n"
        "print(bool(paddle.allclose(w.grad, paddle.grad(f(w, k).sum(), w)[0])))\n"
    )
    assert run_python(script).stdout.strip() == "True"


def test_the_default_mode_takes_a_model_in_one_piece():
    layer, before = paddle.jit.to_static(Mixer()), OpcodeExecutorCache().translate_count
    for _ in range(3):
        layer(paddle.randn([2, 5, 8])).sum().backward()
    assert OpcodeExecutorCache().translate_count == before + 1


def test_the_default_mode_runs_a_call_that_reads_values_eagerly():
    def detect(boxes, scores, counts):
        return multiclass_nms3(boxes, scores * 0.5, counts, 0.1, 5, 7)

    arguments = paddle.rand([9, 3, 4]), paddle.rand([9, 3]), paddle.to_tensor([4, 5], "int32")
    assert_close(paddle.jit.to_static(detect)(*arguments), detect(*arguments))


def test_bad_input_raises_and_the_program_lives_on():
    def packed(decay, k, v, offsets):
        return pk.wkv(decay, decay, k, v, cu_seqlens=offsets).y

    static = paddle.jit.to_static(packed, full_graph=True)
    decay, k, offsets = paddle.randn([4]), paddle.randn([9, 4]), paddle.to_tensor([0, 9])
    for arguments, message in (
        ((k[:3], offsets), "wkv: v must have the shape of k"),
        ((k, paddle.to_tensor([0, 10])), "wkv: cu_seqlens must never fall"),
        ((k.astype("int16"), offsets), "wkv: v must have a dtype that polykern supports"),
    ):
        with pytest.raises(ValueError, match=message):
            static(decay, k, *arguments)
    assert_close([static(decay, k, k, offsets)], [packed(decay, k, k, offsets)])


def test_a_wrong_option_is_named():
    def rotate(x):
        return pk.rope(x, base="ten")

    with pytest.raises(TypeError, match="rope: base must be a number, got 'ten'"):
        paddle.jit.to_static(rotate, full_graph=True)(paddle.randn([1, 3, 2, 4]))


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_gradient_that_does_not_exist_raises(full_graph):
    def sloped(q, slopes):
        return pk.attention(q, q, q, alibi_slopes=slopes)

    def in_place(q, slopes):
        rotated = q * slopes
        pk.rope(rotated, inplace=True)
        return rotated * 2

    q, slopes = paddle.randn([1, 4, 4, 4]), paddle.randn([4])
    slopes.stop_gradient = False
    for function, message in (
        (sloped, "alibi_slopes has no gradient"),
        (in_place, "q is written in place"),
    ):
        with pytest.raises(Exception, match=message):
            paddle.jit.to_static(function, full_graph=full_graph)(q, slopes).sum().backward()


@pytest.mark.parametrize("full_graph", [True, False])
def test_an_added_mask_gets_the_gradient_that_it_gets_eagerly(full_graph):
    def masked(q, mask):
        return pk.attention(q, q, q, mask=mask).sin().sum()

    q, grads = paddle.randn([1, 4, 4, 4]), []
    for function in (masked, paddle.jit.to_static(masked, full_graph=full_graph)):
        mask = paddle.eye(4)
        mask.stop_gradient = False
        function(q, mask).backward()
        grads.append(mask.grad)
    assert grads[0].abs().max() > 0 and paddle.equal_all(*grads)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_cache_is_written_where_it_lies_and_in_order(full_graph):
    def step(x, weight, state):
        before = (state * 2).sin()
        first = pk.causal_conv1d_decode(x, weight, state)
        between = state + 1
        second = pk.causal_conv1d_decode(x, weight, state)
        return before, first, between, second, state * 2

    static, weight = paddle.jit.to_static(step, full_graph=full_graph), paddle.randn([8, 4])
    states = [paddle.zeros([2, 3, 8]) for _ in range(2)]
    address = states[0].data_ptr()
    for _ in range(3):
        x = paddle.randn([2, 1, 8])
        assert_close(static(x, weight, states[0]), step(x, weight, states[1]))
    assert_close(states[:1], states[1:])
    assert states[0].data_ptr() == address


def test_a_write_to_a_tensor_with_a_view_is_refused():
    def step(x, weight, state):
        first_row = state[0]
        return pk.causal_conv1d_decode(x, weight, state), first_row + 1

    with pytest.raises(ValueError, match="viewed Tensor"):
        paddle.jit.to_static(step, full_graph=True)(
            *map(paddle.ones, ([2, 1, 8], [8, 4], [2, 3, 8]))
        )


def test_a_static_program_trains_and_is_served(tmp_path):
    script = Path(__file__).with_name("static_program.py")
    assert run_python(script, tmp_path).stdout.strip().endswith("served")
