"""Samples, with Paddle's predictor, from the model that train_hybrid.py has exported."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import paddle
from numpy.typing import NDArray

import polykern.paddle  # noqa: F401 (It registers the operators that the model holds.)
from common.text import Corpus, printable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        request = json.loads((folder / "sample.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(f"{folder} must come from train_hybrid.py --export: {error}")

    config = paddle.inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)

    def next_scores(tokens: NDArray[np.int64]) -> list[float]:
        return list(predictor.run([paddle.to_tensor(tokens[None], place="cpu")])[0][0].tolist())

    print(printable(Corpus(request.pop("alphabet")).sample(next_scores, **request)))


if __name__ == "__main__":
    main()
