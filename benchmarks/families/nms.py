from __future__ import annotations

from functools import partial

import torch

import polykern as pk
from benchmarks.workload import Run, Setup, Tensor, Workload, array, require_close
from polykern.ops.nms import reference

_IOU, _KEPT = 0.45, 100


def _setup(
    shape: tuple[int, int, int], candidates: int, device: str, busy_classes: int | None = None
) -> Setup:
    images, classes, count = shape
    corners = torch.rand(images, count, 2, device=device) * 0.8
    boxes = torch.cat([corners, corners + torch.rand_like(corners) * 0.2 + 0.02], 2)
    scores = torch.rand(shape, device=device)
    busy_classes = busy_classes or classes
    scores[:, busy_classes:] = 0
    least = torch.tensor(1 - candidates / (busy_classes * count)).item()
    options = {"score_threshold": least, "iou_threshold": _IOU, "max_detections": _KEPT}
    ours = partial(pk.multiclass_nms, boxes, scores, **options)

    def check() -> None:
        expected = reference.multiclass_nms(array(boxes[-1:]), array(scores[-1:]), **options)
        for name, a, b in zip(("detections", "index", "counts"), ours(), expected, strict=True):
            require_close(name, a[-1:], b, scores.dtype)

    def torchvision() -> Run:
        from torchvision.ops import batched_nms

        def one_image(boxes: Tensor, scores: Tensor) -> Tensor:
            labels, numbers = (scores > least).nonzero(as_tuple=True)
            return batched_nms(boxes[numbers], scores[labels, numbers], labels, _IOU)[:_KEPT]

        return lambda: list(map(one_image, boxes, scores))

    def paddle() -> Run:
        import paddle

        tensors = [paddle.to_tensor(x.numpy()) for x in (boxes, scores)]
        attributes = least, -1, _KEPT, _IOU, True, 1.0, -1
        return lambda: paddle._C_ops.multiclass_nms3(*tensors, None, *attributes)

    peers = {"Paddle": paddle} if device == "cpu" else {"torchvision": torchvision}
    return Setup(ours, check, peers, [scores.nbytes])


_SHAPE, _NAME = (8, 80, 8400), "multiclass_nms 8×80×8400, 5000 candidates an image"

WORKLOADS = [
    Workload(_NAME, "cuda", partial(_setup, _SHAPE, 5000)),
    Workload(f"{_NAME}, in 2 classes", "cuda", partial(_setup, _SHAPE, 5000, busy_classes=2)),
    Workload(_NAME, "cpu", partial(_setup, _SHAPE, 5000)),
]
