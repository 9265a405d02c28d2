"""Drop-ins for RWKV-4's CUDA extension."""

from __future__ import annotations

from polykern._dispatch import trace_whole
from polykern._operator import Tensor
from polykern.ops import wkv as _wkv

__all__ = ["RUN_CUDA", "wkv_cuda"]

RUN_CUDA = _wkv.stateless_wkv


class wkv_cuda:
    """The compiled module's two functions. Here `w` is `-exp(time_decay)`."""

    @staticmethod
    def forward(
        B: int, T: int, C: int, w: Tensor, u: Tensor, k: Tensor, v: Tensor, y: Tensor
    ) -> None:
        """Fills `y`."""
        _wkv.check_sizes(B, T, C, k)
        _wkv.WKV_INTO.call(time_decay=w, time_first=u, k=k, v=v, y=y)

    @staticmethod
    def backward(
        B: int, T: int, C: int, w: Tensor, u: Tensor, k: Tensor, v: Tensor, *tensors: Tensor
    ) -> None:
        """Takes `gy, gw, gu, gk, gv` as in RWKV-v4, or `y` before those as in RWKV-v4neo.

        `gw` and `gu` are `[B,C]`, and `gw` is the gradient of the raw `time_decay`. The first form
        adds to these two, and the second overwrites them.
        """
        if len(tensors) not in (5, 6):
            raise TypeError(
                "wkv_cuda.backward: v must be followed by [y,] gy, gw, gu, gk and gv, "
                f"got {len(tensors)} arguments"
            )
        _wkv.check_sizes(B, T, C, k)
        grad_y, grad_w, grad_u, grad_k, grad_v = tensors[-5:]
        inputs = {"time_decay": w, "time_first": u, "k": k, "v": v}
        *_, checkpoints = _wkv.WKV_CHECKPOINTS.call(**inputs)
        _wkv.WKV_GRADS_INTO.call(
            **inputs,
            checkpoints=checkpoints,
            grad_y=grad_y,
            grad_time_decay=grad_w,
            grad_time_first=grad_u,
            grad_k=grad_k,
            grad_v=grad_v,
            add_parameter_grads=len(tensors) == 5,
        )


trace_whole(globals())
