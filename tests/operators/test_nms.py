import numpy as np
import pytest
import torch

import polykern as pk
from helpers.nms import random_paddle_call
from polykern.compat.paddle import multiclass_nms3


def scene(images, classes, count, side=0.2):
    corners = torch.rand(images, count, 2)
    boxes = torch.cat([corners, corners + torch.rand_like(corners) * side], 2)
    return boxes, torch.rand(images, classes, count)


def test_the_gpu_returns_exactly_what_the_cpu_does(gpu):
    for seed in range(300):
        tensors, attributes = random_paddle_call(seed, np.float32)
        results = [
            multiclass_nms3(
                *(x if x is None else torch.tensor(x, device=device) for x in tensors), *attributes
            )
            for device in ("cpu", gpu)
        ]
        torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("eta", [1.0, 0.99])
def test_the_gpu_agrees_on_large_scenes(gpu, dtype, eta):
    torch.manual_seed(0)
    tensors = [x.to(dtype) for x in scene(3, 7, 5000)]
    options = {"score_threshold": 0.1, "iou_threshold": 0.6, "max_detections": 1500, "eta": eta}
    results = [
        tuple(pk.multiclass_nms(*(x.to(device) for x in tensors), **options))
        for device in ("cpu", gpu)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)


def test_400_000_boxes_need_little_memory(device, memory):
    torch.manual_seed(0)
    boxes, scores = (x.to(device) for x in scene(1, 2, 400_000))
    options = {"score_threshold": 0.0, "iou_threshold": 0.3}
    got = pk.multiclass_nms(boxes, scores, **options)
    assert sum(size for _, _, size, _ in memory.blocks) < 8 * (boxes.nbytes + scores.nbytes)

    best = scores[0].amax(0).topk(2000).indices.sort().values
    expected = pk.multiclass_nms(boxes[:, best], scores[..., best], **options)
    assert got.counts.item() == 100
    assert torch.equal(got.detections, expected.detections)
    assert torch.equal(got.index.long(), best[expected.index.long()])


def test_an_iou_equal_to_the_threshold_survives(device):
    boxes = torch.tensor([[[0, 0, 2, 1], [0, 0, 1, 1.0]]], device=device)
    scores = torch.tensor([[[0.5, 0.5]]], device=device)
    for threshold, kept in ((0.5, [0, 1]), (0.4999, [0, -1])):
        result = pk.multiclass_nms(
            boxes, scores, score_threshold=0, iou_threshold=threshold, max_detections=2
        )
        assert result.index.tolist() == [kept]


def test_half_boxes_have_float32_areas(device):
    boxes = torch.tensor([[[0, 0, 2000, 2000], [0, 0, 2000, 600]]], dtype=torch.half, device=device)
    scores = torch.tensor([[[0.9, 0.8]]], device=device)
    with torch.autocast(device, torch.float16):
        result = pk.multiclass_nms(boxes, scores, score_threshold=0, iou_threshold=0.5)
    assert result.counts.item() == 2
    assert torch.equal(result.detections[0, :2, 1], scores[0, 0])


@pytest.mark.parametrize("spoiled", [[0], [3], [0, 1, 2, 3]])
@pytest.mark.parametrize("score", [0.9, 0.75])
def test_a_box_with_nan_suppresses_nothing(spoiled, score, device):
    boxes = torch.tensor([[[0.0, 0, 9, 9], [0, 0, 1, 1], [5, 5, 6, 6], [5, 5, 6, 6.1]]])
    boxes[0, 0, spoiled] = torch.nan
    scores = torch.tensor([[[score, 0.8, 0.7, 0.6]]])
    _, indices, counts = pk.multiclass_nms(
        boxes.to(device), scores.to(device), score_threshold=0, iou_threshold=0.5, max_detections=4
    )
    assert counts.tolist() == [3] and sorted(indices[0, :3].tolist()) == [0, 1, 2]
