"""What each operator computes, in float64 NumPy. These are specifications, slow and unchecked."""

from polykern.reference._rope import rope, rope_grads
from polykern.reference._wkv import wkv, wkv_grads

__all__ = ["rope", "rope_grads", "wkv", "wkv_grads"]
