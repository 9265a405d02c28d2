from hypothesis import strategies as st

from helpers.strategies import (
    cases_of,
    few,
    flag,
    length,
)
from polykern.ops.nms import cases


def gpu_kernels(case, arguments, dtype):
    return ["gpu_select"]


@cases_of(cases.NMS)
def _(draw):
    optional = {
        "pre_top_k": length,
        "max_detections": length,
        "normalized": flag,
        "iou_threshold": st.sampled_from([0.0, 0.5, 0.75, 1.0]),
        "eta": st.just(0.875),
    }
    options = draw(st.fixed_dictionaries({}, optional=optional))
    classes = draw(few)
    background = draw(st.sampled_from([None, *range(classes)]))
    return cases.inputs(
        draw(few), classes, draw(length), levels=16, background=background, **options
    )
