"""Trains a small RWKV-4 character model with polykern's wkv, and samples from it."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tqdm import trange

import polykern as pk
from rwkv.frameworks import FRAMEWORKS, Framework
from rwkv.model import Model, plain_wkv
from rwkv.text import Corpus, read_text


def train(
    model: Model, corpus: Corpus, options: argparse.Namespace, steps: int, label: str
) -> tuple[list[float], float]:
    """Returns each step's loss, and the median seconds a step."""
    framework = model.framework
    update = framework.adam(model.parameters(), options.learning_rate)
    random = np.random.default_rng(options.seed)
    losses, seconds = [], []
    progress = trange(steps, desc=label, unit="step")
    for _ in progress:
        tokens = corpus.batch(random, options.batch, options.context + 1)
        start = time.perf_counter()
        loss = model.loss(framework.tensor(tokens[:, :-1]), framework.tensor(tokens[:, 1:]))
        loss.backward()
        update()
        losses.append(float(loss.item()))  # This also waits for the GPU.
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{statistics.fmean(losses[-20:]):.3f}", refresh=False)
    return losses, statistics.median(seconds)


def generate(model: Model, corpus: Corpus, prompt: str, length: int, seed: int) -> str:
    """Reads the prompt in one call, and then goes token by token from the state."""
    random, temperature = np.random.default_rng(seed), 0.7
    tokens, states, sample = corpus.encode(prompt), None, prompt
    with model.framework.library.no_grad():
        for _ in range(length):
            logits, states = model.forward(model.framework.tensor(tokens[None]), states)
            scores = np.array(logits[0, -1].tolist()) / temperature
            tokens = np.array([np.argmax(scores + random.gumbel(size=len(scores)))])
            sample += corpus.alphabet[tokens[0]]
    return sample


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options() -> tuple[argparse.Namespace, Corpus]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=list(FRAMEWORKS), default="torch")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if it is usable"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", help="of FILE (default: UTF-8, or what its first bytes say)")
    parser.add_argument("--steps", type=positive, default=700)
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--context", type=positive, default=256, help="characters in a sequence")
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--sample", type=positive, default=400, help="characters to generate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write each step's loss here")
    options = parser.parse_args()
    if not find_spec(options.framework):
        parser.error(f"--framework {options.framework} is not installed")
    try:
        corpus = Corpus(read_text(options.text, options.encoding))
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"--text: {error}")
    if len(corpus.text) <= options.context:
        parser.error(
            f"--text must be longer than --context {options.context}, "
            f"got {len(corpus.text)} characters"
        )
    return options, corpus


def choose_device(framework: Framework) -> str:
    if not framework.has_gpu():
        return "cpu"
    framework.device = "cuda"
    try:
        k = framework.tensor(np.zeros((1, 1, 1), np.float32))
        pk.explain(pk.wkv, k[0, 0], k[0, 0], k, k)
    except RuntimeError:
        print("There is a GPU, but polykern was built without nvcc, so this runs on the CPU.")
        return "cpu"
    return "cuda"


def main() -> None:
    options, corpus = parse_options()
    framework = FRAMEWORKS[options.framework]()
    if options.device == "cuda" and not framework.has_gpu():
        sys.exit(f"--device cuda: {options.framework} finds no GPU")
    framework.device = options.device or choose_device(framework)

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
    print(sample.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), end="\n\n")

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
