"""Fused kernels for language and vision models.

Every function takes torch, Paddle or OneFlow tensors, with autograd, or NumPy or CuPy arrays,
and returns the same kind on the same device.
"""

from polykern import _native, amp
from polykern._kernel_choice import explain, use_kernel
from polykern.ops.rope import rope
from polykern.ops.wkv import wkv

__version__: str = _native.version
__all__ = ["amp", "explain", "rope", "use_kernel", "wkv"]
