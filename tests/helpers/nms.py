import numpy as np


def random_paddle_call(seed, dtype):
    """Arrays and attributes for multiclass_nms3, in either layout, with ties and flat boxes."""
    random = np.random.default_rng(seed)
    images, classes, count = random.integers(1, [4, 6, 120]).tolist()
    rois_num = (
        None
        if seed % 3
        else random.integers(count // 2 + 1, size=images, dtype=np.int32) + (seed % 2)
    )
    if rois_num is None:
        box_shape, score_shape = (images, count), (images, classes, count)
    else:
        box_shape = score_shape = (rois_num.sum(), classes)

    corners = random.uniform(0, 20, (*box_shape, 2))
    boxes = np.concatenate([corners, corners + random.uniform(-1, 12, corners.shape)], -1)
    if random.random() < 0.6:
        boxes = boxes.round()
    levels = random.choice([4, 16, 10_000])
    scores = random.integers(levels, size=score_shape) / levels

    def pick(*values):
        return values[random.integers(len(values))]

    attributes = (
        pick(0.0, 0.1, 0.25, 0.9),  # score_threshold
        pick(-1, 0, 3, 20, 400),  # nms_top_k
        pick(-1, 0, 1, 10, 100),  # keep_top_k
        pick(0.0, 0.25, 0.3, 0.5, 0.8),  # nms_threshold
        pick(True, False),  # normalized
        pick(1.0, 1.0, 0.9, 0.5),  # nms_eta
        pick(-1, 0, classes - 1),  # background_label
    )
    return (boxes.astype(dtype), scores.astype(dtype), rois_num), attributes
