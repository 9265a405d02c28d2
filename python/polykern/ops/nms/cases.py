from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern._check.case import Arguments, Case, Family
from polykern.ops.nms import NmsResult, reference

NMS = Family(
    "multiclass_nms",
    run=lambda **arguments: pk.multiclass_nms(**arguments)._asdict(),
    reference=lambda **arguments: NmsResult(*reference.multiclass_nms(**arguments))._asdict(),
    reference_grads=lambda grads, **arguments: {},
    main=("boxes", "scores"),
    differentiable=(),
    constant=("detections",),
    # Detections are copies of inputs, so they are compared bit for bit.
    parts=lambda name, x: {name: x.astype(np.float32).view(np.int32)},
)


def inputs(
    images: int,
    classes: int,
    boxes: int,
    *,
    canvas: int = 30,
    sides: tuple[int, int] = (1, 12),
    levels: int = 2**20,
    edit: Callable[[Arguments], None] = lambda arguments: None,
    **options: Any,
) -> Callable[[np.random.Generator], Arguments]:
    """Corners are whole numbers, so many an IoU equals the threshold. Few `levels` make ties."""

    def build(random: np.random.Generator) -> Arguments:
        corners = random.integers(canvas, size=(images, boxes, 2)).astype(float)
        arguments = {
            "boxes": np.concatenate([corners, corners + random.integers(*sides, corners.shape)], 2),
            "scores": random.integers(levels, size=(images, classes, boxes)) / levels,
            "score_threshold": 0.25,
            "iou_threshold": 0.25,
        }
        edit(arguments)
        return arguments | options

    return build


def _odd_scores(arguments: Arguments) -> None:
    scores = arguments["scores"]
    scores -= 0.5
    scores[..., ::7], scores[..., 1::7], scores[..., 2::7] = np.nan, -0.0, 0.0
    scores[..., 3::7] = -np.inf


def _crowds(arguments: Arguments) -> None:
    """Most boxes are near twins of one of a few, and each crowd has its own range of scores."""
    boxes, scores = arguments["boxes"], arguments["scores"]
    crowd = np.arange(boxes.shape[1]) % 9
    boxes += 24.0 * crowd[:, None]
    scores += crowd


def _crowded(**options: Any) -> Callable[[np.random.Generator], Arguments]:
    return inputs(1, 2, 7000, canvas=4, sides=(40, 44), edit=_crowds, **options)


CASES = (
    Case(NMS, "plain", inputs(3, 4, 60, max_detections=40), everywhere=True),
    Case(
        NMS,
        "every option",
        inputs(
            2,
            5,
            90,
            levels=16,
            pre_top_k=30,
            background=1,
            normalized=False,
            eta=0.875,
            iou_threshold=0.75,
            max_detections=120,
        ),
        everywhere=True,
    ),
    Case(NMS, "ties", inputs(2, 6, 200, levels=4, iou_threshold=0.5)),
    Case(
        NMS,
        "all scores equal",
        inputs(1, 3, 1500, levels=1, score_threshold=-1.0, max_detections=700),
    ),
    Case(NMS, "boxes without area", inputs(2, 3, 150, canvas=8, sides=(-1, 3))),
    Case(NMS, "pixels without area", inputs(2, 3, 150, canvas=8, sides=(-2, 3), normalized=False)),
    Case(NMS, "odd scores", inputs(2, 3, 70, edit=_odd_scores, score_threshold=-np.inf)),
    Case(NMS, "one survivor a class", inputs(2, 3, 40, iou_threshold=-1.0)),
    Case(NMS, "heavy overlap", inputs(1, 2, 3000, canvas=12, sides=(20, 30), iou_threshold=0.5)),
    Case(
        NMS,
        "eta over many batches",
        inputs(1, 2, 2500, canvas=25, iou_threshold=0.9375, eta=0.9921875, max_detections=2000),
    ),
    Case(
        NMS,
        "pre_top_k cuts a batch",
        inputs(1, 2, 2500, levels=64, pre_top_k=777, max_detections=900),
    ),
    Case(NMS, "crowds", _crowded(iou_threshold=0.5)),
    Case(NMS, "crowds, with eta", _crowded(iou_threshold=0.9375, eta=0.96875)),
    Case(NMS, "pre_top_k cuts the crowds", _crowded(iou_threshold=0.8125, pre_top_k=4700)),
    Case(NMS, "many survivors", inputs(1, 3, 1200, canvas=250, sides=(1, 5), max_detections=3000)),
    Case(NMS, "many classes", inputs(2, 700, 9, levels=32)),
    Case(NMS, "no candidates", inputs(2, 3, 20, score_threshold=1.0)),
    Case(NMS, "no detections wanted", inputs(2, 3, 20, max_detections=0)),
    Case(NMS, "no candidates wanted", inputs(2, 3, 20, pre_top_k=0)),
    Case(NMS, "no boxes", inputs(2, 3, 0), everywhere=True),
    Case(NMS, "no classes", inputs(2, 0, 5)),
    Case(NMS, "no images", inputs(0, 3, 5)),
)
