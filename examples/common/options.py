"""The command line that the training examples share."""

from __future__ import annotations

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import polykern as pk
from common.frameworks import FRAMEWORKS, Framework
from common.text import Corpus, read_text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options(
    parser: argparse.ArgumentParser, **defaults: int
) -> tuple[argparse.Namespace, Corpus]:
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
    parser.set_defaults(**defaults)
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


def _choose_device(framework: Framework) -> str:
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


def open_framework(options: argparse.Namespace) -> Framework:
    framework = FRAMEWORKS[options.framework]()
    if options.device == "cuda" and not framework.has_gpu():
        sys.exit(f"--device cuda: {options.framework} finds no GPU")
    framework.device = options.device or _choose_device(framework)
    return framework
