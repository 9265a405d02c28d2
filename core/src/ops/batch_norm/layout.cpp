#include "ops/batch_norm/layout.h"

#include <cstdlib>
#include <utility>

namespace polykern::batch_norm {

Layout::Layout(const TensorView& x_view, const TensorView& grad_view, const TensorView& out_view,
               int64_t channel_axis)
    : x{}, grad{}, out{}, axes(0), sizes{1, 1, 1, 1}, positions(1), dtype(x_view.dtype) {
  if (channel_axis < 0) channel_axis += x_view.rank;
  channels = x_view.size(channel_axis);
  const std::pair<Tensor*, const TensorView*> tensors[] = {
      {&x, &x_view}, {&grad, &grad_view}, {&out, &out_view}};
  for (const auto& [tensor, view] : tensors) {
    if (*view) *tensor = {view->data, view->stride(channel_axis), {}};
  }

  int order[kMostAxes], count = 0;
  for (int axis = x_view.rank - 1; axis >= 0; --axis) {
    if (axis == channel_axis || x_view.size(axis) == 1) continue;
    int place = count++;
    for (; place > 0 && std::abs(x_view.stride(order[place - 1])) > std::abs(x_view.stride(axis));
         --place) {
      order[place] = order[place - 1];
    }
    order[place] = axis;
  }

  for (int i = 0; i < count; ++i) {
    const int axis = order[i];
    positions *= x_view.size(axis);
    bool continues = axes > 0;
    for (const auto& [tensor, view] : tensors) {
      continues = continues &&
                  (!*view || view->stride(axis) == tensor->strides[axes - 1] * sizes[axes - 1]);
    }
    if (!continues) {
      for (const auto& [tensor, view] : tensors)
        tensor->strides[axes] = *view ? view->stride(axis) : 0;
      ++axes;
    }
    sizes[axes - 1] *= x_view.size(axis);
  }
  axes = greater(axes, 1);

  constexpr int64_t kShortestRun = 8;
  across_channels = channels > 1 && (sizes[0] < kShortestRun ||
                                     std::abs(x.channel_stride) < std::abs(x.strides[0]));
}

}  // namespace polykern::batch_norm
