#include "runtime/outputs.h"

#include "polykern/ops/nms.h"

namespace polykern {

template <>
void describe_outputs(MulticlassNms& op) {
  const Outputs outputs(op.scores);
  const int64_t images = op.scores.size(-3);
  outputs.dense(op.detections, op.detections.dtype, {images, op.max_detections, 6});
  outputs.dense(op.index, DType::int32, {images, op.max_detections});
  outputs.dense(op.counts, DType::int32, {images});
}

}  // namespace polykern
