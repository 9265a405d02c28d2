"""Tells transformers' own forward hooks from those of a user."""

from __future__ import annotations

from collections.abc import Iterable


def any_user_hook(hooks: Iterable[object]) -> bool:
    """transformers leaves its hook for outputs on a module, where it is idle until a call asks."""
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)
