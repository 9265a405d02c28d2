"""What each operator does under a framework's autocast.

`policy[function, dtype]`, where `dtype` is autocast's "float16" or "bfloat16", says what happens
to the function's main inputs: "autocast" casts them to that dtype, "float32" casts them to float32
and "keep" leaves them as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping

from polykern._autocast import HALVES, RULES, rules

__all__ = ["policy"]


class _Policy(MutableMapping[tuple[str, str], str]):
    def __getitem__(self, key: tuple[str, str]) -> str:
        if key not in rules:
            functions = sorted({function for function, _ in rules})
            raise KeyError(
                f"amp.policy: key must be (one of {functions}, one of {HALVES}), got {key}"
            )
        return rules[key]

    def __setitem__(self, key: tuple[str, str], rule: str) -> None:
        self[key]
        if rule not in RULES:
            raise ValueError(f"amp.policy: the rule for {key} must be one of {RULES}, got {rule!r}")
        rules[key] = rule

    def __delitem__(self, key: tuple[str, str]) -> None:
        raise TypeError("amp.policy: entries can be changed, but not removed")

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(rules)

    def __len__(self) -> int:
        return len(rules)

    def __repr__(self) -> str:
        return repr(rules)


policy: MutableMapping[tuple[str, str], str] = _Policy()
