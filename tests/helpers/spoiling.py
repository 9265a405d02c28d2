"""Draws a change to one argument, of the kinds that callers make by mistake."""

import math

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
INDICES = [-1, -2, 0, 1, 5, 100, 2**31 - 1, -(2**31)]
# No size between these could be allocated without harm to the machine.
VALUES = [None, -1, 0, 1, 3, 2**62, -(2**62), 2**70, 0.5, -0.5, math.nan, math.inf, "text", (1,)]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def spoil(draw, value):
    if not torch.is_tensor(value):
        return draw(st.sampled_from(VALUES))
    changes = ["dtype", "more axes", "not a tensor"]
    changes += ["fewer axes", "size", "axes swapped", "broadcast"] * bool(value.ndim)
    changes += ["index"] * 6 * (value.dtype in (torch.int32, torch.int64) and value.numel() > 0)
    axis = draw(st.integers(0, max(value.ndim - 1, 0)))
    shape = list(value.shape)
    match draw(st.sampled_from(changes)):
        case "dtype":
            return value.nan_to_num().to(draw(st.sampled_from(DTYPES)))
        case "more axes":
            return value.view(shape[:axis] + [1] * draw(st.sampled_from([1, 7])) + shape[axis:])
        case "not a tensor":
            return draw(st.sampled_from([None, 1.5, "text", [1, 2], value.float().numpy()]))
        case "fewer axes":
            del shape[axis]
        case "size":
            shape[axis] = draw(st.sampled_from([0, 1, shape[axis] + 1, 2 * shape[axis], 300]))
        case "axes swapped":
            return value.transpose(axis, -1)
        case "broadcast":
            return value.narrow(axis, 0, min(shape[axis], 1)).expand(shape)
        case "index":
            value = value.clone()
            value.view(-1)[draw(st.integers(0, value.numel() - 1))] = draw(st.sampled_from(INDICES))
            return value
    if not value.numel():
        return value.new_zeros(shape)
    return value.flatten()[torch.arange(math.prod(shape)) % value.numel()].view(shape)
