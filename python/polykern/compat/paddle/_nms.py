from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from polykern._arguments import check_numbers, type_name, wrong_shape
from polykern._dispatch import find_shim
from polykern._operator import Array, Tensor, Tensors
from polykern._shim import Shim
from polykern.ops.nms import NMS_EXACT

_NAME = "multiclass_nms3"


def multiclass_nms3(
    bboxes: Tensor,
    scores: Tensor,
    rois_num: Tensor | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> Tensors:
    """Returns `(out, index, nms_rois_num)`, whose lengths depend on the data, so it waits.

    Takes boxes `[N,M,4]` with scores `[N,C,M]`, or boxes `[M,C,4]` with scores `[M,C]` and each
    image's number of boxes in `rois_num`.
    """
    shim = find_shim(NMS_EXACT.function, "scores", scores)
    shim.check_types(NMS_EXACT, (bboxes, scores))
    if len(scores.shape) not in (2, 3):
        raise wrong_shape(_NAME, "scores", "[N,C,M] or [M,C]", scores)
    if len(bboxes.shape) == 3 and bboxes.shape[2] in (8, 16, 24, 32):
        raise NotImplementedError(f"{_NAME}: bboxes must be boxes of 4 numbers, got polygons")
    check_numbers(
        _NAME,
        score_threshold=score_threshold,
        nms_top_k=nms_top_k,
        keep_top_k=keep_top_k,
        nms_threshold=nms_threshold,
        nms_eta=nms_eta,
        background_label=background_label,
    )
    by_class, classes = len(scores.shape) == 2, scores.shape[1]

    def suppress(bboxes: Tensor, scores: Tensor) -> Tensors:
        candidates = _least(scores.shape[0 if by_class else 2], nms_top_k)
        limit = _least(-1 if min(classes, candidates) < 0 else classes * candidates, keep_top_k)
        if limit < 0:
            raise ValueError(
                f"{_NAME}: keep_top_k must be at least 0 where the candidates are not known yet, "
                f"got {keep_top_k}"
            )
        background = (
            None if background_label < 0 or 0 <= classes <= background_label else background_label
        )
        # Paddle's attributes are float32, even beside float64 tensors.
        score, iou, eta = np.array([score_threshold, nms_threshold, nms_eta], np.float32).tolist()
        return NMS_EXACT.call(
            boxes=bboxes,
            scores=scores,
            score_threshold=score,
            iou_threshold=iou,
            pre_top_k=0 if limit == 0 else None if candidates < 0 else candidates,
            max_detections=max(limit, 1),
            background=background,
            normalized=normalized,
            eta=eta,
            boxes_by_class=by_class,
        )

    def detect(bboxes: Tensor, scores: Tensor) -> list[tuple[Array, Array]]:
        """Each image's detections and their boxes, in Paddle's order."""
        detections, index, counts = suppress(bboxes, scores)
        lengths = shim.to_host(counts)
        longest = int(lengths.max(initial=0))
        rows, numbers = (shim.to_host(x[:, :longest]) for x in (detections, index))
        images = []
        for image, length in enumerate(lengths):
            labels = rows[image, :length, 0]
            order = np.lexsort((numbers[image, :length], labels) if by_class else (labels,))
            images.append((rows[image, order], numbers[image, order].astype(np.int64)))
        return images

    if not by_class and shim.library.__name__ == "paddle" and shim.is_traced():
        return _compact_in_graph(shim, shim.sizes(scores)[2], *suppress(bboxes, scores))
    if by_class:
        if list(bboxes.shape) != [*scores.shape, 4]:
            raise wrong_shape(_NAME, "bboxes", f"[M,C,4] = {[*scores.shape, 4]}", bboxes)
        spans = list(pairwise(_box_offsets(shim, rois_num, scores.shape[0])))
        images = [detect(bboxes[begin:end], scores[begin:end])[0] for begin, end in spans]
        indices = [
            (begin + numbers) * classes + rows[:, 0].astype(np.int64)
            for (begin, _), (rows, numbers) in zip(spans, images, strict=True)
        ]
    else:
        images = detect(bboxes, scores)
        indices = [image * scores.shape[2] + numbers for image, (_, numbers) in enumerate(images)]

    out = np.concatenate([np.empty((0, 6), np.float32), *(rows for rows, _ in images)])
    index = np.concatenate([np.empty(0, np.int64), *indices]).astype(np.int32)[:, None]
    counts = np.array([len(rows) for rows, _ in images], np.int32)
    results = [shim.from_host(array, scores) for array in (out, index, counts)]
    return shim.cast(results[0], shim.dtype(scores)), results[1], results[2]


def _least(*limits: int) -> int:
    """A negative limit is none, or a size that is not known yet."""
    return min((limit for limit in limits if limit >= 0), default=-1)


def _compact_in_graph(
    shim: Shim, boxes: Any, detections: Tensor, index: Tensor, counts: Tensor
) -> Tensors:
    """Sorts by image and class with Paddle's own operators, and then drops the padding.

    Dropping comes last, because a predictor's oneDNN kernels fail on empty tensors.
    """
    paddle, images = shim.library, shim.arange(shim.sizes(index)[0], index).unsqueeze(1)
    order = paddle.argsort(
        (images * 2**31 + detections[:, :, 0].astype("int64")).flatten(), stable=True
    )
    numbers = (index.astype("int64") + images * boxes).astype("int32").reshape([-1, 1])
    kept = paddle.nonzero(index.flatten()[order] >= 0)
    out, numbers = (paddle.gather_nd(x[order], kept) for x in (detections.flatten(0, 1), numbers))
    return out, numbers, counts


def _box_offsets(shim: Shim, rois_num: Tensor, boxes: int) -> list[int]:
    if not isinstance(rois_num, shim.tensor_types) or shim.dtype(rois_num) not in (
        "int32",
        "int64",
    ):
        raise TypeError(
            f"{_NAME}: rois_num must be {shim.kind} of int32 or int64 when scores is [M,C], "
            f"got {type_name(rois_num)}"
        )
    counts = shim.to_host(rois_num)
    if counts.ndim != 1 or (counts < 0).any() or counts.sum() > boxes:
        raise ValueError(
            f"{_NAME}: rois_num must be [N] counts that add up to at most M = {boxes}, got {counts}"
        )
    return [0, *np.cumsum(counts).tolist()]
