// NMS's kernels, and the arithmetic that they share so as to agree to the bit.
//
// An image keeps at most max_detections, so no class needs more survivors than that. Both back ends
// find each class's survivors, best first, and then merge each image's lists.
#pragma once

#include "polykern/ops/nms.h"
#include "runtime/isa.h"
#include "runtime/workspace.h"

namespace polykern::nms {

/// V is a number, or on the CPU a vector of them.
template <class V>
struct Box {
  V left, top, right, bottom;

  /// `pixel` is 1 for pixel coordinates, and otherwise 0.
  POLYKERN_INLINE V area(V pixel) const {
    return ((right < left) | (bottom < top)) ? V{}
                                             : (right - left + pixel) * (bottom - top + pixel);
  }
};

/// NaN for two empty boxes that touch. A box with a NaN in its sides or area overlaps nothing.
template <class V>
POLYKERN_INLINE V iou(const Box<V>& a, const Box<V>& b, V pixel) {
  const auto touch =
      (b.left <= a.right) & (b.right >= a.left) & (b.top <= a.bottom) & (b.bottom >= a.top);
  const V width =
      (b.right < a.right ? b.right : a.right) - (a.left < b.left ? b.left : a.left) + pixel;
  const V height =
      (b.bottom < a.bottom ? b.bottom : a.bottom) - (a.top < b.top ? b.top : a.top) + pixel;
  const V shared = width * height, whole = a.area(pixel) + b.area(pixel) - shared;
  return (touch & (whole == whole)) ? shared / whole : V{};
}

/// The IoU threshold after one more survivor.
template <class R>
POLYKERN_INLINE R tightened(R threshold, R eta) {
  return eta < 1 && threshold > R(0.5) ? threshold * eta : threshold;
}

struct Call {
  Strided<4> boxes;   // [N,C,M,4]
  Strided<3> scores;  // [N,C,M]
  Strided<3> detections;
  int32_t *index, *counts;
  int64_t images, classes, background;
  int boxes_per_class, most_candidates, max_detections;
  int most_survivors;  // In a class.
  double score_threshold, iou_threshold, eta;
  bool normalized;

  explicit Call(const MulticlassNms& op);

  /// `Access` reads and writes single elements of any floating dtype.
  template <class R, class Access>
  POLYKERN_KERNEL_INLINE Box<R> box(int64_t image, int64_t label, int number) const {
    const auto side = [&](int i) -> R {
      return Access::read(boxes, boxes.offset(image, label, number, i));
    };
    return {side(0), side(1), side(2), side(3)};
  }

  /// Fills one row of the results. A label of -1 makes it padding.
  template <class R, class Access>
  POLYKERN_KERNEL_INLINE void report(int64_t image, int row, int64_t label, int number) const {
    R values[6] = {-1, -1, -1, -1, -1, -1};
    if (label >= 0) {
      const Box<R> sides = box<R, Access>(image, label, number);
      values[0] = label;
      values[1] = Access::read(scores, scores.offset(image, label, number));
      values[2] = sides.left, values[3] = sides.top, values[4] = sides.right,
      values[5] = sides.bottom;
    }
    for (int i = 0; i < 6; ++i)
      Access::write(detections, detections.offset(image, row, i), values[i]);
    index[image * max_detections + row] = label >= 0 ? number : -1;
  }
};

template <Isa>
void run_cpu(const MulticlassNms& op, const Context& context, Workspace& workspace);

void run_gpu(const MulticlassNms& op, const Context& context, Workspace& workspace);

}  // namespace polykern::nms
