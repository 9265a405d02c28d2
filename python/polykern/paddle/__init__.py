"""Importing this readies every operator for Paddle, eager and under `paddle.jit.to_static`."""

import paddle

import polykern
from polykern.paddle import _shim  # noqa: F401

# Our Python runs as it is while a graph is traced, so Paddle need not rewrite it.
paddle.jit.ignore_module([polykern])
