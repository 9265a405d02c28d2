#pragma once

#include <optional>

#include "polykern/plan.h"

namespace POLYKERN_PUBLIC polykern {

/// Greedy non-maximum suppression in each class, and then each image's best survivors. Ties go to
/// the lower class, and then to the lower box. Outputs are contiguous, and padded with -1.
struct MulticlassNms {
  Input boxes;                       ///< [N,M,4]: x1, y1, x2, y2.
  Input scores;                      ///< [N,C,M].
  double score_threshold = 0;        ///< Candidates score above this.
  double iou_threshold = 0.5;        ///< Survivors overlap no better one by more than this.
  std::optional<int64_t> pre_top_k;  ///< The most candidates in a class.
  int64_t max_detections = 100;
  std::optional<int64_t> background;  ///< A class to skip.
  bool normalized = true;             ///< If false, coordinates are pixels and sizes gain 1.
  double eta = 1;  ///< Each survivor multiplies a threshold above 0.5 by this, if it is below 1.
  bool boxes_by_class = false;  ///< One image, with boxes [M,C,4] and scores [M,C].

  Output detections;  ///< [N,max_detections,6], float32 or float64: class, score and box.
  Output index;       ///< [N,max_detections] int32: each detection's box.
  Output counts;      ///< [N] int32.

  POLYKERN_OPERATOR("multiclass_nms", boxes, scores, score_threshold, iou_threshold, pre_top_k,
                    max_detections, background, normalized, eta, boxes_by_class, detections, index,
                    counts)
};

}  // namespace POLYKERN_PUBLIC polykern
