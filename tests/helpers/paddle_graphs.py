import numpy as np
import paddle
from paddle.static import InputSpec


def assert_close(got, expected, tolerance=1e-5):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), tolerance, tolerance, strict=True)


def predictor(path):
    """With the default configuration. It returns a function of Paddle's tensors."""
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    served = paddle.inference.create_predictor(config)

    def run(*tensors):
        for name, tensor in zip(served.get_input_names(), tensors, strict=True):
            served.get_input_handle(name).copy_from_cpu(tensor.numpy())
        served.run()
        names = served.get_output_names()
        return [paddle.to_tensor(served.get_output_handle(x).copy_to_cpu()) for x in names]

    return run


class Calling(paddle.nn.Layer):
    """Paddle saves parameters only for a layer, and serves no model without any."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        self.unused = self.create_parameter([1])
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, tensors):
        return self.function(self, *tensors)


def save(layer, path, tensors, unknown=2, **options):
    """The first `unknown` sizes are left open, in each tensor that has more."""
    specs = [
        InputSpec(
            [None] * unknown + list(x.shape[unknown:]) if x.ndim > unknown else x.shape,
            x.dtype,
            f"x{i}",
        )
        for i, x in enumerate(tensors)
    ]
    paddle.jit.save(layer, str(path), [specs], **options)
