from __future__ import annotations

import numpy as np

from polykern._operator import Array


def _iou(box: Array, others: Array, pixel: int) -> Array:
    def area(boxes: Array) -> Array:
        sides = boxes[..., 2:] - boxes[..., :2]
        return np.where((sides < 0).any(-1), 0, (sides + pixel).prod(-1))

    touch = ((others[:, :2] <= box[2:]) & (others[:, 2:] >= box[:2])).all(1)
    with np.errstate(invalid="ignore", divide="ignore"):
        sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
        shared = (sides + pixel).prod(1)
        whole = area(box) + area(others) - shared
        return np.where(touch & ~np.isnan(whole), shared / whole, 0)


def multiclass_nms(
    boxes: Array,
    scores: Array,
    *,
    score_threshold: float,
    iou_threshold: float,
    pre_top_k: int | None = None,
    max_detections: int = 100,
    background: int | None = None,
    normalized: bool = True,
    eta: float = 1.0,
) -> tuple[Array, Array, Array]:
    """Returns detections, index and counts."""
    detections = np.full((len(boxes), max_detections, 6), -1.0)
    index = np.full((len(boxes), max_detections), -1)
    for image, (sides, by_class) in enumerate(zip(boxes, scores, strict=True)):
        found = []
        for label, values in enumerate(by_class):
            order = np.argsort(-values, kind="stable")
            kept: list[int] = []
            threshold = iou_threshold
            for box in order[values[order] > score_threshold][:pre_top_k]:
                # A NaN fails this test, and so suppresses.
                if (_iou(sides[box], sides[kept], int(not normalized)) <= threshold).all():
                    kept.append(box)
                    threshold *= eta if eta < 1 and threshold > 0.5 else 1
            found += [(-values[box], label, box) for box in kept if label != background]
        for row, (negated, label, box) in enumerate(sorted(found)[:max_detections]):
            detections[image, row], index[image, row] = (label, -negated, *sides[box]), box
    return detections, index, (index >= 0).sum(1)
