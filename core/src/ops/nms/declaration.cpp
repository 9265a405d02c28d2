#include "declaration/declaration.h"

#include "polykern/ops/nms.h"

namespace polykern {

POLYKERN_DECLARE(MulticlassNms) {
  const Expression shared = !field(op.boxes_by_class), most = field(op.max_detections);
  const Size N("N", either(shared, axis_of(op.scores, 0), 1)), C("C", axis_of(op.scores, 1));
  const Size M("M", axis_of(op.scores, either(shared, 2, 0)));
  declare.tensor(op.scores, kFloat, {either(shared, N, M), C, when(shared, M)}).spelled("[N,C,M]");
  declare.tensor(op.boxes, kFloat, {either(shared, N, M), either(shared, M, C), 4});
  // Classes are reported as floats, and boxes as int32.
  declare.require(op.scores, C <= 1 << 24 && M <= 1 << 30,
                  "must have at most 2^24 classes and 2^30 boxes, got {} and {}", {C, M});
  declare.between(op.pre_top_k, 0, INT64_MAX);
  declare.between(op.max_detections, 0, 1 << 30);
  const Expression background = field(op.background);
  declare.require(op.background, !given(op.background) || (0 <= background && background <= C - 1),
                  "must be between 0 and {}, got {}", {C - 1, background});

  declare.tensor(op.detections, accumulator_of(op.detections), {N, most, 6}).contiguous();
  declare.tensor(op.index, DType::int32, {N, most}).contiguous();
  declare.tensor(op.counts, DType::int32, {N}).contiguous();
}

}  // namespace polykern
