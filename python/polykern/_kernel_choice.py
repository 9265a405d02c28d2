"""Asking which kernel would run, and forcing one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Explanation(NamedTuple):
    kernel: str
    declined: dict[str, str]


class Override(NamedTuple):
    kernel: str | None
    # If present, operators do not run. They add what they would have done.
    explanations: list[Explanation] | None


current: ContextVar[Override | None] = ContextVar("polykern_kernel_override", default=None)


@contextmanager
def overriding(override: Override | None) -> Iterator[None]:
    token = current.set(override)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Makes this thread's calls in the block, and their backward passes, use the kernel `name`.

    A call that the kernel can't take raises ValueError. Kernel names may change between releases.
    """
    if not isinstance(name, str):
        raise TypeError(f"use_kernel: name must be a str, got {name!r}")
    if not name:
        raise ValueError("use_kernel: name must be a kernel's name, got an empty string")
    outer = current.get()
    with overriding(Override(name, outer.explanations if outer else None)):
        yield


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Names the kernel that `fn(*args, **kwargs)` would run, and says why each faster one won't.

    The arguments are checked as in a real call, but no kernel runs and nothing is written.
    """
    outer = current.get()
    explanations: list[Explanation] = []
    with overriding(Override(outer.kernel if outer else None, explanations)):
        fn(*args, **kwargs)
    if not explanations:
        raise ValueError(f"explain: fn must call a polykern operator, got {fn!r}, which did not")
    return explanations[0]
