"""Non-maximum suppression."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from polykern._autocast import declare_autocast
from polykern._operator import Operator, Tensor


class NmsResult(NamedTuple):
    detections: Tensor
    index: Tensor
    counts: Tensor


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    iou_threshold: float,
    pre_top_k: int | None = None,
    max_detections: int = 100,
    background: int | None = None,
    normalized: bool = True,
    eta: float = 1.0,
) -> NmsResult:
    """Suppresses overlapping boxes in each class, and returns each image's best survivors.

    Args:
        boxes: `[N,M,4]` of (x1, y1, x2, y2).
        scores: `[N,C,M]`.
        score_threshold: Candidates score above this.
        iou_threshold: A candidate survives if its IoU with every better survivor is at most this.
        pre_top_k: The most candidates in a class.
        max_detections: The most detections in an image.
        background: A class to skip.
        normalized: If False, coordinates are pixels, and widths and heights gain 1.
        eta: If below 1, each survivor multiplies its class's threshold by this while that is
            above 0.5.

    Returns:
        `detections`: float32 `[N,max_detections,6]` of (class, score, box), by descending score,
        then by class and then by box. `index`: each one's box. Both are padded with -1.
        `counts`: `[N]`.
    """
    if score_threshold is None or iou_threshold is None:
        name = "score_threshold" if score_threshold is None else "iou_threshold"
        raise TypeError(f"multiclass_nms: {name} must be a number, got None")
    outputs = NMS.call(
        boxes=boxes,
        scores=scores,
        score_threshold=score_threshold,
        iou_threshold=iou_threshold,
        pre_top_k=pre_top_k,
        max_detections=max_detections,
        background=background,
        normalized=normalized,
        eta=eta,
    )
    return NmsResult(*outputs)


_ATTRS = "score_threshold iou_threshold pre_top_k max_detections background normalized eta"
_suppression = partial(
    Operator,
    function="multiclass_nms",
    core="multiclass_nms",
    lead="scores",
    inputs="boxes scores",
    outputs=" ".join(NmsResult._fields),
    autocast="boxes scores",
    required="score_threshold iou_threshold",
)

NMS = _suppression(
    "multiclass_nms", attrs=_ATTRS, batched=lambda _: ("boxes", "scores", *NmsResult._fields)
)
# For drop-ins, which keep float64, and may have a box for each class.
NMS_EXACT = _suppression("_multiclass_nms_exact", attrs=f"{_ATTRS} boxes_by_class", dtype="scores")

OPERATORS = (NMS, NMS_EXACT)

declare_autocast("multiclass_nms", float16="keep", bfloat16="keep")
