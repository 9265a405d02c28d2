"""Paddle's flags, as the environment sets them."""

from __future__ import annotations

import os


def is_set(flag: str) -> bool:
    return os.environ.get(flag, "0").lower() in ("1", "true", "t", "yes", "y")
