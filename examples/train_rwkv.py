"""Trains a small RWKV-4 character model with polykern's wkv, and samples from it."""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

import polykern as pk
from common.options import open_framework, parse_options
from common.text import Corpus, printable
from rwkv.model import Model, plain_wkv


def train(
    model: Model, corpus: Corpus, options: argparse.Namespace, steps: int, label: str
) -> tuple[list[float], float]:
    """Returns each step's loss, and the median seconds a step."""
    framework = model.framework
    optimiser = framework.adam(model.parameters(), options.learning_rate)
    random = np.random.default_rng(options.seed)
    losses, seconds = [], []
    progress = trange(steps, desc=label, unit="step")
    for _ in progress:
        tokens = corpus.batch(random, options.batch, options.context + 1)
        start = time.perf_counter()
        loss = model.loss(framework.tensor(tokens[:, :-1]), framework.tensor(tokens[:, 1:]))
        loss.backward()
        framework.update(optimiser)
        losses.append(float(loss.item()))  # This also waits for the GPU.
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{statistics.fmean(losses[-20:]):.3f}", refresh=False)
    return losses, statistics.median(seconds)


def generate(model: Model, corpus: Corpus, prompt: str, length: int, seed: int) -> str:
    """Reads the prompt in one call, and then goes token by token from the state."""
    states = None

    def next_scores(tokens: NDArray[np.int64]) -> list[float]:
        nonlocal states
        logits, states = model.forward(model.framework.tensor(tokens[None]), states)
        return list(logits[0, -1].tolist())

    with model.framework.library.no_grad():
        return corpus.sample(next_scores, prompt, length, seed)


def main() -> None:
    options, corpus = parse_options(argparse.ArgumentParser(description=__doc__))
    framework = open_framework(options)

    sizes = len(corpus.alphabet), options.width, options.layers, options.seed
    model = Model(framework, pk.wkv, *sizes)
    print(
        f"RWKV-4, {options.layers} layers of width {options.width}, on {len(corpus.text):,} "
        f"characters, in {options.framework} on {framework.device}"
    )
    losses, fused_seconds = train(model, corpus, options, options.steps, "polykern wkv")
    if options.losses:
        options.losses.write_text("".join(f"{loss:.6f}\n" for loss in losses))
    print(f"Loss: {losses[0]:.3f} at first, {statistics.fmean(losses[-20:]):.3f} at the end.\n")

    sample = generate(model, corpus, corpus.text[:40], options.sample, options.seed)
    print(printable(sample), end="\n\n")

    plain = Model(framework, plain_wkv(framework), *sizes)
    plain_losses, plain_seconds = train(plain, corpus, options, min(options.steps, 7), "plain wkv")
    drift = max(abs(a - b) for a, b in zip(losses, plain_losses, strict=False))
    print(
        f"A training step takes {fused_seconds * 1e3:.1f} ms, against {plain_seconds * 1e3:.1f} ms "
        f"with wkv in plain {options.framework} operations: {plain_seconds / fused_seconds:.1f}x "
        f"faster. Their losses differ by {drift:.0e}."
    )


if __name__ == "__main__":
    main()
