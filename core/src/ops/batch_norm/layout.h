// The tensors of a call as channels by positions, whatever their rank and strides.
#pragma once

#include "runtime/portable.h"

namespace polykern::batch_norm {

struct Layout {
  static constexpr int kMostAxes = 4;

  struct Tensor {
    void* data;  // Null if absent.
    int64_t channel_stride, strides[kMostAxes];
  };

  /// `out` is y or x's gradient.
  Tensor x, grad, out;
  /// The other axes, innermost in x first, and merged wherever all three tensors allow.
  int axes;
  int64_t sizes[kMostAxes];
  int64_t channels, positions;
  DType dtype;
  /// Whether vectors run across channels. Otherwise they run along the innermost of those axes.
  bool across_channels;

  Layout(const TensorView& x, const TensorView& grad, const TensorView& out, int64_t channel_axis);

  POLYKERN_INLINE int64_t vector_stride(const Tensor& tensor) const {
    return across_channels ? tensor.channel_stride : tensor.strides[0];
  }
};

}  // namespace polykern::batch_norm
