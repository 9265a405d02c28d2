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
  checks.floating(op.boxes);
  checks.floating(op.scores);
  if (op.boxes_by_class) {
    checks.rank(op.scores, 2, 2, "[M,C]");
    checks.shape(op.boxes, {op.scores.size(0), op.scores.size(1), 4}, "[M,C,4]");
  } else {
    checks.rank(op.scores, 3, 3, "[N,C,M]");
    checks.shape(op.boxes, {op.scores.size(0), op.scores.size(2), 4}, "[N,M,4]");
  }
  const int64_t images = op.scores.size(-3), classes = op.scores.size(1);
  // Classes are reported as floats, and boxes as int32.
  if (classes > 1 << 24 || op.scores.size(op.boxes_by_class ? 0 : 2) > 1 << 30) {
    checks.fail(&op.scores, "must have at most 2^24 classes and 2^30 boxes, got ",
                shape_of(op.scores));
  }

  if (std::isnan(op.score_threshold)) checks.fail(&op.score_threshold, "must be a number, got nan");
  if (!std::isfinite(float(op.iou_threshold))) {
    checks.fail(&op.iou_threshold, "must be finite, got ", op.iou_threshold);
  }
  if (!(op.eta >= 0)) checks.fail(&op.eta, "must not be negative, got ", op.eta);
  if (op.pre_top_k) checks.between(&op.pre_top_k, *op.pre_top_k, 0, INT64_MAX);
  if (op.background) checks.between(&op.background, *op.background, 0, classes - 1);
  checks.between(&op.max_detections, op.max_detections, 0, 1 << 30);
  if (classes * nms::Call(op).most_survivors > INT32_MAX) {
    checks.fail(&op.max_detections, "times the ", classes, " classes must be below 2^31, got ",
                op.max_detections);
  }

  checks.floating(op.detections);
  checks.dense(op.detections, accumulator_of(op.detections.dtype), {images, op.max_detections, 6},
               "[N,max_detections,6]");
  checks.dense(op.index, DType::int32, {images, op.max_detections}, "[N,max_detections]");
  checks.dense(op.counts, DType::int32, {images}, "[N]");
}

POLYKERN_PLAN(MulticlassNms, "gpu_select", nms::run_gpu, nms::run_cpu);

}  // namespace polykern
