#include <algorithm>
#include <cmath>

#include "ops/nms/kernels.h"
#include "runtime/kernel.h"

namespace polykern {

nms::Call::Call(const MulticlassNms& op)
    : boxes(op.boxes),
      scores(op.scores),
      detections(op.detections),
      index(static_cast<int32_t*>(op.index.data)),
      counts(static_cast<int32_t*>(op.counts.data)),
      images(op.scores.size(-3)),
      classes(op.scores.size(1)),
      background(op.background.value_or(-1)),
      boxes_per_class(op.scores.size(op.boxes_by_class ? 0 : 2)),
      most_candidates(std::min<int64_t>(op.pre_top_k.value_or(boxes_per_class), boxes_per_class)),
      max_detections(op.max_detections),
      most_survivors(std::min(most_candidates, max_detections)),
      score_threshold(op.score_threshold),
      iou_threshold(op.iou_threshold),
      eta(op.eta),
      normalized(op.normalized) {
  if (op.boxes_by_class) {
    std::swap(boxes.strides[1], boxes.strides[2]);
    std::swap(scores.strides[1], scores.strides[2]);
  } else {
    std::swap(boxes.strides[0], boxes.strides[1]);
  }
}

template <>
void check(const MulticlassNms& op, Checks& checks) {
  if (std::isnan(op.score_threshold)) checks.fail(&op.score_threshold, "must be a number, got nan");
  if (!std::isfinite(float(op.iou_threshold))) {
    checks.fail(&op.iou_threshold, "must be finite, got ", op.iou_threshold);
  }
  if (!(op.eta >= 0)) checks.fail(&op.eta, "must not be negative, got ", op.eta);
  const int64_t classes = op.scores.size(1);
  if (classes * nms::Call(op).most_survivors > INT32_MAX) {
    checks.fail(&op.max_detections, "times the ", classes, " classes must be below 2^31, got ",
                op.max_detections);
  }
  checks.floating(op.detections);
}

POLYKERN_PLAN(MulticlassNms, "gpu_select", nms::run_gpu, nms::run_cpu);

}  // namespace polykern
