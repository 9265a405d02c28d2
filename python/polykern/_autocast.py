"""The table behind amp.policy."""

HALVES = ("float16", "bfloat16")
RULES = ("autocast", "float32", "keep")

# A plain dict, so that torch.compile guards on it and recompiles when it changes.
rules: dict[tuple[str, str], str] = {}


def declare_autocast(function: str, *, float16: str, bfloat16: str) -> None:
    rules[function, "float16"] = float16
    rules[function, "bfloat16"] = bfloat16


def target_dtype(function: str, role: str | None, half: str) -> str | None:
    """What an input with `role` is cast to under autocast to `half`. None leaves it alone."""
    rule = rules[function, half] if role == "policy" else role
    return half if rule == "autocast" else "float32" if rule == "float32" else None
