"""Non-maximum suppression."""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern._arguments import check_size, wrong_shape
from polykern._autocast import declare_autocast
from polykern._dispatch import call
from polykern._operator import (
    Allocator,
    Attr,
    Input,
    Operator,
    Output,
    Tensor,
    Tensors,
    accumulator,
)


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
    attrs = (score_threshold, iou_threshold, pre_top_k, max_detections, background, normalized, eta)
    return NmsResult(*call(NMS, (boxes, scores), attrs))


def _results(
    new: Allocator, scores: Tensor, images: int, max_detections: int, dtype: str
) -> Tensors:
    check_size("multiclass_nms", "max_detections", max_detections, 0, 2**30)
    return (
        new.empty((images, max_detections, 6), dtype, scores),
        new.empty((images, max_detections), "int32", scores),
        new.empty((images,), "int32", scores),
    )


def _allocate(new: Allocator, boxes: Tensor, scores: Tensor, *attrs: Any) -> Tensors:
    if len(scores.shape) != 3:
        raise wrong_shape("multiclass_nms", "scores", "[N,C,M]", scores)
    return _results(new, scores, scores.shape[0], attrs[3], "float32")


def _allocate_exact(new: Allocator, boxes: Tensor, scores: Tensor, *attrs: Any) -> Tensors:
    images = 1 if attrs[-1] else scores.shape[0]
    return _results(new, scores, images, attrs[3], accumulator(new.dtype(scores)))


NMS = Operator(
    "multiclass_nms",
    function="multiclass_nms",
    lead="scores",
    inputs=(Input("boxes", autocast="policy"), Input("scores", autocast="policy")),
    attrs=(
        Attr("score_threshold", "float"),
        Attr("iou_threshold", "float"),
        Attr("pre_top_k", "int?", None),
        Attr("max_detections", "int", 100),
        Attr("background", "int?", None),
        Attr("normalized", "bool", True),
        Attr("eta", "float", 1.0),
    ),
    outputs=[Output(name) for name in NmsResult._fields],
    allocate=_allocate,
    batched=lambda *_: ("boxes", "scores", *NmsResult._fields),
)

# For drop-ins, which keep float64, and may have a box for each class.
NMS_EXACT = Operator(
    "_multiclass_nms_exact",
    function="multiclass_nms",
    lead="scores",
    inputs=NMS.inputs,
    attrs=(*NMS.attrs, Attr("boxes_by_class", "bool", False)),
    outputs=NMS.outputs,
    allocate=_allocate_exact,
    core="multiclass_nms",
)

OPERATORS = (NMS, NMS_EXACT)

declare_autocast("multiclass_nms", float16="keep", bfloat16="keep")
