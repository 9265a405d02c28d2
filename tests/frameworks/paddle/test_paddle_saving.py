"""`jit.save`, and then `jit.load` and `paddle.inference`."""

import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

import polykern as pk
import polykern.paddle
from helpers.common import EVERYWHERE, run_script
from helpers.nms import random_paddle_call
from helpers.paddle_graphs import Calling, assert_close, predictor, save
from polykern._check.compare import measure, misses
from polykern._check.drivers import PaddleDriver
from polykern.compat import causal_conv1d, fla, flash_attn, rwkv
from polykern.compat import paddle as ours
from polykern.paddle import nn

STORED = Path(__file__).parents[2] / "data" / "paddle_format_1"


class ServingDriver(PaddleDriver):
    has_autograd = False


@pytest.mark.parametrize("served", [False, True], ids=["loaded", "served"])
@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_cases_with_unknown_sizes(case, served, tmp_path):
    def run(**arguments):
        # Paddle refuses an input that is not used, and `like` only gives a dtype.
        tensors = {k: x for k, x in arguments.items() if paddle.is_tensor(x) and k != "like"}
        names = []

        def call(_, *values):
            results = case.family.run(**(arguments | dict(zip(tensors, values, strict=True))))
            names[:] = [name for name, x in results.items() if x is not None]
            return [results[name].clone() for name in names]

        specs = [
            paddle.static.InputSpec(
                [None, None, *x.shape[2:]] if x.ndim > 2 else x.shape,
                x.dtype,
                name,
                stop_gradient=x.stop_gradient and not served,
            )
            for name, x in tensors.items()
        ]
        paddle.jit.save(Calling(call), str(tmp_path / "model"), [specs])
        if served:
            results = predictor(tmp_path / "model")(*tensors.values())
        else:
            loaded = paddle.jit.load(str(tmp_path / "model"))
            loaded.train()
            results = paddle.utils.flatten(loaded(*tensors.values()))
        return dict(zip(names, results, strict=True))

    driver = ServingDriver() if served else PaddleDriver()
    assert not misses(measure(case, "float32", driver, run), "float32")


def drop_in_calls():
    """Each is a function of one tensor, with that tensor's sizes after the batch and the length."""
    w, codes = np.random.default_rng(0).normal(size=(192, 32)).astype("f"), np.ones((192, 4), "b")

    def constant(array):
        small = array.dtype == np.int8  # A graph has no constants of these.
        return paddle.to_tensor(array.astype("i") if small else array).astype(str(array.dtype))

    plain, grouped = (
        [x.numpy() for x in ours.weight_quantize(constant(w), *how)]
        for how in (["llm.int8"], ["weight_only_int8", None, 64])
    )

    def packing(x):
        rows, length = paddle.shape(x)[0], paddle.shape(x)[1]
        offsets = (paddle.arange(rows + 1) * length).astype("int32")
        return offsets, offsets, 64, 64

    def with_cache(x):
        caches = [paddle.concat([x, x], 1) * n for n in (1, 2)]
        lengths = paddle.ones_like(x[:, 0, 0, 0], "int32")
        out = flash_attn.flash_attn_with_kvcache(
            x, *caches, x, -x, cache_seqlens=lengths, causal=True
        )
        return [out, caches[1] * 1]

    def updated(x):
        state = x[:, :1].transpose([0, 2, 1]).tile([1, 1, 3])
        y = causal_conv1d.causal_conv1d_update(x.transpose([0, 2, 1]), state, constant(w[:8, :4]))
        return [y, state * 1]

    def filled(x):
        x = x.detach()
        y = paddle.zeros_like(x)
        rwkv.wkv_cuda.forward(
            x.shape[0], x.shape[1], 8, -constant(w[0, :8]).exp(), constant(w[1, :8]), x, x, y
        )
        return y * 1

    def routed(x):
        tokens = x.flatten(0, 1)
        y, weights, index, *_ = ours.moe_gate_dispatch(tokens, tokens.abs(), None, 2, 16, True)
        return ours.moe_combine(y, weights, index.T)

    def delta_rule(function, by_channel):
        def call(x):
            g, beta = -(x if by_channel else x[..., 0]).abs(), x[..., 1].sigmoid()
            return function(
                x, x, x, g=g, beta=beta, use_qk_l2norm_in_kernel=True, output_final_state=True
            )

        return call

    heads = [2, 8]
    return {
        "flash_attention": (lambda x: ours.flash_attention(x, x, x, causal=True)[0], heads),
        "qkvpacked": (lambda x: ours.flash_attn_qkvpacked(x)[0], [4, 2, 8]),
        "unpadded": (
            lambda x: ours.flash_attn_unpadded(*[x.flatten(0, 1)] * 3, *packing(x), 0.3)[0],
            heads,
        ),
        "varlen_qkvpacked": (
            lambda x: ours.flash_attn_varlen_qkvpacked(
                x.flatten(0, 1), *packing(x), 0.3, varlen_padded=False
            )[0],
            [3, 2, 8],
        ),
        "sdpa": (lambda x: ours.scaled_dot_product_attention(x, x, x, is_causal=True), heads),
        "rope": (lambda x: ours.fused_rotary_position_embedding(x, -x)[:2], heads),
        "batch_norm": (
            lambda x: ours.batch_norm(
                x, constant(w[0, :8]), constant(w[1, :8]).abs(), data_format="NLC"
            ),
            [8],
        ),
        "moe": (routed, [8]),
        "moe_permute": (
            lambda x: ours.moe_gate_dispatch_permute(
                x.flatten(0, 1), x.flatten(0, 1).abs(), None, 2, 3, 2
            ),
            [8],
        ),
        "matmul": (lambda x: ours.matmul(x, constant(w)), [192]),
        "int8": (
            lambda x: ours.dequant_int8(
                ours.matmul(
                    ours.quant_int8(x.flatten(0, 1), None, None, 0.3, 0, 127, -127), constant(codes)
                ),
                constant(w[0, :4]),
                "float32",
            ),
            [192],
        ),
        "llm_int8": (
            lambda x: ours.llm_int8_linear(x, constant(plain[0]), None, constant(plain[1]), 2.0),
            [192],
        ),
        "quant_linear": (
            lambda x: ours.quant_linear(x, constant(codes), in_num_col_dims=2),
            [96, 2],
        ),
        "weight_only": (
            lambda x: ours.weight_only_linear(
                x, constant(grouped[0]), None, constant(grouped[1]), group_size=64
            ),
            [192],
        ),
        "weight_quantize": (
            lambda x: ours.weight_dequantize(*ours.weight_quantize(x[0, 0])),
            [64, 16],
        ),
        "flash_attn_func": (lambda x: flash_attn.flash_attn_func(x, x, x, causal=True), heads),
        "flash_attn_qkvpacked_func": (flash_attn.flash_attn_qkvpacked_func, [3, 2, 8]),
        "flash_attn_kvpacked_func": (
            lambda x: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x),
            [2, 2, 8],
        ),
        "flash_attn_varlen_func": (
            lambda x: flash_attn.flash_attn_varlen_func(*[x.flatten(0, 1)] * 3, *packing(x)),
            heads,
        ),
        "flash_attn_varlen_qkvpacked_func": (
            lambda x: flash_attn.flash_attn_varlen_qkvpacked_func(
                x.flatten(0, 1), *packing(x)[1:3]
            ),
            [3, 2, 8],
        ),
        "flash_attn_varlen_kvpacked_func": (
            lambda x: flash_attn.flash_attn_varlen_kvpacked_func(
                x.flatten(0, 1)[:, 0], x.flatten(0, 1), *packing(x)
            ),
            [2, 2, 8],
        ),
        "flash_attn_with_kvcache": (with_cache, heads),
        "chunk_kda": (delta_rule(fla.chunk_kda, True), heads),
        "fused_recurrent_kda": (delta_rule(fla.fused_recurrent_kda, True), heads),
        "chunk_gated_delta_rule": (delta_rule(fla.chunk_gated_delta_rule, False), heads),
        "fused_recurrent_gated_delta_rule": (
            delta_rule(fla.fused_recurrent_gated_delta_rule, False),
            heads,
        ),
        "fused_kda_gate": (lambda x: fla.fused_kda_gate(x, constant(w[0, :2])), heads),
        "fla's convolution": (
            lambda x: fla.causal_conv1d(x, constant(w[:8, :4]), output_final_state=True),
            [8],
        ),
        "rms_norm_gated": (lambda x: fla.rms_norm_gated(x, -x, constant(w[0, :8]), None), heads),
        "causal_conv1d_fn": (
            lambda x: causal_conv1d.causal_conv1d_fn(x.transpose([0, 2, 1]), constant(w[:8, :4])),
            [8],
        ),
        "causal_conv1d_update": (updated, [8]),
        "RUN_CUDA": (
            lambda x: rwkv.RUN_CUDA(
                x.shape[0], x.shape[1], 8, constant(w[0, :8]), constant(w[1, :8]), x, x
            ),
            [8],
        ),
        "wkv_cuda": (filled, [8]),
    }


@pytest.mark.parametrize("name", drop_in_calls())
def test_drop_ins_are_served_with_unknown_batch_and_length(name, tmp_path):
    function, sizes = drop_in_calls()[name]
    layer = Calling(lambda _, x: function(x))
    save(layer, tmp_path / "model", [paddle.randn([2, 5, *sizes])])
    served = predictor(tmp_path / "model")
    for lead in ([2, 5], [3, 1]):
        x = paddle.randn([*lead, *sizes])
        assert_close(served(x), paddle.utils.flatten(function(x)))


def test_multiclass_nms3_is_served(tmp_path):
    rows = 0
    for seed in range(40):
        (boxes, scores, counts), options = random_paddle_call(seed, np.float32)
        if counts is not None or scores.ndim == 2:
            continue
        tensors = [paddle.to_tensor(boxes), paddle.to_tensor(scores)]
        layer = Calling(lambda _, *x, options=options: ours.multiclass_nms3(*x, None, *options))
        save(layer, tmp_path / f"{seed}", tensors, unknown=1)
        expected = paddle._C_ops.multiclass_nms3(*tensors, None, *options)
        assert_close(predictor(tmp_path / f"{seed}")(*tensors), expected, 0)
        rows += expected[0].shape[0]
    assert rows > 100


def remembering(layer, x):
    """Nothing that it returns depends on what it writes."""
    pk.causal_conv1d_decode(x, layer.weight, layer.recent)
    before = layer.mean * 2
    pk.batch_norm(x, layer.mean, layer.variance, training=True, channel_axis=-1)
    return before + x.mean()


def reading(layer, x):
    before = layer.recent * 2
    y = pk.causal_conv1d_decode(x, layer.weight, layer.recent)
    fresh = [pk.causal_conv1d_decode(x, layer.weight, paddle.zeros([2, 3, 8])) for _ in range(2)]
    return (
        before,
        y,
        layer.recent * 2,
        pk.causal_conv1d_decode(x, layer.weight, layer.recent),
        *fresh,
    )


def with_buffers(function):
    paddle.seed(0)
    shapes = {"weight": [8, 4], "recent": [2, 3, 8], "mean": [8], "variance": [8]}
    return Calling(function, **{name: paddle.rand(shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    "load", [predictor, lambda path: paddle.jit.load(str(path))], ids=["served", "loaded"]
)
@pytest.mark.parametrize("function", [remembering, reading])
@pytest.mark.parametrize("whole", [False, True])
def test_buffers_that_are_written_in_place_survive_saving(function, load, whole, tmp_path):
    save(
        with_buffers(function),
        tmp_path / "model",
        [paddle.randn([2, 5, 8])],
        skip_prune_program=whole,
    )
    eager, loaded = with_buffers(function), load(tmp_path / "model")
    for length in (5, 1, 2):
        x = paddle.randn([2, length, 8])
        assert_close(paddle.utils.flatten(loaded(x)), paddle.utils.flatten(eager([x])))


def test_running_statistics_move_while_a_loaded_model_trains(tmp_path):
    def normalised(layer, x):
        y = pk.batch_norm(x, layer.mean, layer.variance, training=True, channel_axis=-1)
        return y.sin() + layer.mean

    save(with_buffers(normalised), tmp_path / "model", [paddle.randn([2, 5, 8])])
    eager, loaded = with_buffers(normalised), paddle.jit.load(str(tmp_path / "model"))
    loaded.train()
    for length in (5, 3):
        x = paddle.randn([2, length, 8]).requires_grad_()
        assert_close(*([y, *paddle.grad(y.sum(), x)] for y in (loaded(x), eager([x]))), 1e-4)


class Looping(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.mixer = nn.Attention(8, 2)
        self.cache = self.mixer.new_cache(1, 20)
        for name, tensor in self.cache.items():
            self.register_buffer(name, tensor)

    def forward(self, tensors):
        x, steps = tensors
        for _ in range(steps):
            x = x + 50 * self.mixer(x, cache=self.cache)
        return x


def test_a_saved_loop_decodes_from_its_cache(tmp_path):
    tensors = [paddle.randn([1, 2, 8]), paddle.to_tensor(3)]
    with paddle.no_grad():
        save(Looping(), tmp_path / "model", tensors, unknown=0)
        eager, served = Looping(), predictor(tmp_path / "model")
        for _ in range(2):
            assert_close(served(*tensors), [eager(tensors)], 1e-4)


SERVE = """
    from paddle.inference import Config, create_predictor
    import numpy as np, paddle, polykern.paddle
    folder = {!r}
    served = create_predictor(Config(folder + "/model.json", folder + "/model.pdiparams"))
    stored = np.load(folder + "/steps.npz")
    for x, y in zip(stored["x"], stored["y"]):
        np.testing.assert_allclose(served.run([paddle.to_tensor(x)])[0].numpy(), y, atol=1e-5)
    print("same")
"""


def test_a_model_of_format_1_is_served_from_a_new_process():
    assert run_script(SERVE.format(str(STORED))).endswith("same")


def test_a_model_of_format_1_trains():
    loaded, stored = paddle.jit.load(str(STORED / "model")), np.load(STORED / "steps.npz")
    loaded.train()
    x = paddle.to_tensor(stored["x"][0], stop_gradient=False)
    loaded(x).square().sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), stored["grad_x"], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"1 wkv;', '"2 wkv;', "a later polykern saved this model"),
        ("; input k ", "; inpt k ", "damaged"),
    ],
)
def test_a_description_that_we_cannot_read_is_named(old, new, message, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.json").write_text((STORED / "model.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        predictor(tmp_path / "model")(paddle.to_tensor(np.load(STORED / "steps.npz")["x"][0]))
