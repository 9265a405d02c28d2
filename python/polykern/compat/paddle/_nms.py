from __future__ import annotations

from itertools import pairwise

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

    def detect(bboxes: Tensor, scores: Tensor) -> list[tuple[Array, Array]]:
        """Each image's detections and their boxes, in Paddle's order."""
        boxes = scores.shape[0 if by_class else 2]
        candidates = boxes if nms_top_k < 0 else min(boxes, nms_top_k)
        limit = classes * candidates if keep_top_k < 0 else min(classes * candidates, keep_top_k)
        background = background_label if 0 <= background_label < classes else None
        # Paddle's attributes are float32, even beside float64 tensors.
        score, iou, eta = np.array([score_threshold, nms_threshold, nms_eta], np.float32).tolist()
        detections, index, counts = NMS_EXACT.call(
            boxes=bboxes,
            scores=scores,
            score_threshold=score,
            iou_threshold=iou,
            pre_top_k=max(candidates, 0),
            max_detections=max(limit, 0),
            background=background,
            normalized=normalized,
            eta=eta,
            boxes_by_class=by_class,
        )

        lengths = shim.to_host(counts)
        longest = int(lengths.max(initial=0))
        rows, numbers = (shim.to_host(x[:, :longest]) for x in (detections, index))
        images = []
        for image, length in enumerate(lengths):
            labels = rows[image, :length, 0]
            order = np.lexsort((numbers[image, :length], labels) if by_class else (labels,))
            images.append((rows[image, order], numbers[image, order].astype(np.int64)))
        return images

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
