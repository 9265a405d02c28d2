"""The training text."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path | None, encoding: str | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks))
    encoding = encoding or next(marked, "utf-8")
    advice = "Name its encoding, as in --encoding cp1252 or --encoding utf-16-le."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {encoding} at byte {error.start}. {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters when read as {encoding}. {advice}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    return text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


class Corpus:
    def __init__(self, text: str) -> None:
        self.text = text
        self.alphabet = sorted(set(text))
        self._numbers = {character: number for number, character in enumerate(self.alphabet)}
        self._tokens = self.encode(text)

    def encode(self, text: str) -> NDArray[np.int64]:
        return np.fromiter((self._numbers[character] for character in text), np.int64, len(text))

    def batch(self, random: np.random.Generator, rows: int, length: int) -> NDArray[np.int64]:
        starts = random.integers(len(self._tokens) - length + 1, size=(rows, 1))
        return self._tokens.take(starts + np.arange(length))

    def sample(
        self,
        next_scores: Callable[[NDArray[np.int64]], list[float]],
        prompt: str,
        length: int,
        seed: int,
    ) -> str:
        """`next_scores` is given the prompt and then each new token, and must remember them."""
        random, temperature = np.random.default_rng(seed), 0.7
        tokens, text = self.encode(prompt), prompt
        for _ in range(length):
            scores = np.array(next_scores(tokens)) / temperature
            tokens = np.array([np.argmax(scores + random.gumbel(size=len(scores)))])
            text += self.alphabet[tokens[0]]
        return text
