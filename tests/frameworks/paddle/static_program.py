"""Run by test_paddle_graphs.py, since static mode lasts for a whole process."""

import sys

import numpy as np
import paddle

import polykern as pk
from polykern.paddle import nn

paddle.enable_static()
path, executor = f"{sys.argv[1]}/model", paddle.static.Executor()
x = paddle.static.data("x", [None, None, 8])
decay = paddle.static.create_parameter([8], "float32")
y = pk.wkv(
    decay,
    decay,
    nn.KimiDeltaAttention(8, head_dim=4, num_heads=2)(x)
    + nn.RwkvTimeMix(8)(x)
    + nn.MixtureOfExperts(8, 8, 4, 2, "sigmoid")(x)
    + paddle.nn.Linear(8, 8)(x),
    x,
).y
turned = y.detach().unsqueeze(2) * 2
pk.rope(turned, inplace=True)
result = turned + 1
inference = paddle.static.default_main_program().clone(mapping := paddle.pir.IrMapping())
loss = (y - x).square().mean()
paddle.optimizer.SGD(1.0).minimize(loss)

executor.run(paddle.static.default_startup_program())
batch = np.random.default_rng(0).normal(size=(3, 11, 8)).astype(np.float32)
losses = [executor.run(feed={"x": batch}, fetch_list=[loss])[0] for _ in range(30)]
assert losses[-1] < 0.8 * losses[0], losses

feeds, results = [mapping.look_up(x)], [mapping.look_up(y), mapping.look_up(result)]
paddle.static.save_inference_model(path, feeds, results, executor, program=inference)
served = paddle.inference.create_predictor(
    paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
)
served.get_input_handle("x").copy_from_cpu(batch[:2, :5].copy())
served.run()
mixed, got = (served.get_output_handle(name).copy_to_cpu() for name in served.get_output_names())
np.testing.assert_allclose(got, pk.rope(mixed[:, :, None] * 2) + 1, atol=1e-6)
np.testing.assert_allclose(
    mixed, executor.run(feed={"x": batch}, fetch_list=[y])[0][:2, :5], atol=1e-6
)
print("served")
