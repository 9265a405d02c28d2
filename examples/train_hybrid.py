"""Trains a small hybrid of KDA, attention and experts from polykern's layers, and samples from it.

In Paddle it then exports the model, and serves it from a new process.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

import polykern as pk
from common.frameworks import Framework
from common.options import open_framework, parse_options
from common.text import Corpus, printable
from hybrid.model import EXPERTS, build_model
from hybrid.steps import eager_step, graph_step

IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"


def train(
    framework: Framework, model: Any, corpus: Corpus, options: argparse.Namespace
) -> list[float]:
    step = (graph_step if options.graph else eager_step)(framework, model, options.learning_rate)
    random, losses = np.random.default_rng(options.seed), []
    progress = trange(options.steps, unit="step", disable=not IS_FIRST_RANK)
    for _ in progress:
        losses.append(step(corpus.batch(random, options.batch, options.context + 1)))
        progress.set_postfix(loss=f"{statistics.fmean(losses[-20:]):.3f}", refresh=False)
    return losses


def print_gate_audit(framework: Framework, model: Any, tokens: Any) -> None:
    with framework.library.no_grad(), pk.record_kda_gates() as reports:
        model.hidden(framework.tensor(tokens))
    for number, report in enumerate(reports, 1):
        print(f"Gates of KDA layer {number}\n{report}\n")


def generate(framework: Framework, model: Any, corpus: Corpus, request: dict[str, Any]) -> str:
    """Reads the prompt in one call, and then goes token by token from the caches."""
    caches = model.new_caches(1, len(request["prompt"]) + request["length"])

    def next_scores(tokens: Any) -> list[float]:
        return list(model.next_scores(framework.tensor(tokens[None]), caches)[0].tolist())

    with framework.library.no_grad():
        return corpus.sample(next_scores, **request)


def export_and_serve(model: Any, corpus: Corpus, request: dict[str, Any], folder: Path) -> None:
    from hybrid.export import export

    export(model, folder, len(request["prompt"]) + request["length"])
    text = json.dumps(request | {"alphabet": "".join(corpus.alphabet)})
    (folder / "sample.json").write_text(text, encoding="utf-8")
    print(f"Exported to {folder}, and served from a new process:\n", flush=True)
    subprocess.run(
        [sys.executable, Path(__file__).with_name("serve_hybrid.py"), folder], check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--graph", action="store_true", help="train under torch.compile, to_static or nn.Graph"
    )
    parser.add_argument(
        "--export", type=Path, metavar="FOLDER", help="keep Paddle's exported model here"
    )
    parser.add_argument(
        "--top-k", type=int, choices=range(1, EXPERTS + 1), default=2, help="experts for each token"
    )
    options, corpus = parse_options(parser, steps=300, layers=4, width=64, context=128)
    if options.export and options.framework != "paddle":
        parser.error("--export needs --framework paddle")
    framework = open_framework(options)

    sizes = len(corpus.alphabet), options.width, options.layers, options.seed, options.top_k
    model = build_model(framework, *sizes)
    losses = train(framework, model, corpus, options)
    if options.graph and options.framework == "oneflow":
        trained, model = model.state_dict(), build_model(framework, *sizes)
        model.load_state_dict({name: weight.to_local() for name, weight in trained.items()})
    if not IS_FIRST_RANK:
        return
    if options.losses:
        options.losses.write_text("".join(f"{loss:.6f}\n" for loss in losses))
    print(f"Loss: {losses[0]:.3f} at first, {statistics.fmean(losses[-20:]):.3f} at the end.\n")

    model.eval()
    random = np.random.default_rng(options.seed)
    print_gate_audit(framework, model, corpus.batch(random, options.batch, options.context))
    request = {"prompt": corpus.text[:40], "length": options.sample, "seed": options.seed}
    print(printable(generate(framework, model, corpus, request)), end="\n\n")
    if options.framework == "paddle":
        with tempfile.TemporaryDirectory() as scratch:
            export_and_serve(model, corpus, request, options.export or Path(scratch))


if __name__ == "__main__":
    main()
