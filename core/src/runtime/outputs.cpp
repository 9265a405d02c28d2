#include "runtime/outputs.h"

#include <algorithm>
#include <numeric>

namespace polykern {

size_t bytes_of(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

void Outputs::describe(TensorView& output, DType dtype, std::span<const int64_t> shape) const {
  if (output) return;
  TensorView view;
  view.device = device_, view.dtype = dtype, view.rank = shape.size();
  int64_t bytes = size_of(dtype);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = std::max<int64_t>(shape[axis], 0);
    view.strides[axis] = bytes / size_of(dtype);
    if (__builtin_mul_overflow(bytes, view.shape[axis], &bytes))
      throw ValueError(concat("an output with an axis of ", shape[axis], " is too large"));
  }
  output = view;
}

void Outputs::rows_like(TensorView& output, DType dtype, const TensorView& model,
                        int64_t size) const {
  if (!model) return;
  std::vector<int64_t> shape(model.shape, model.shape + model.rank);
  if (!shape.empty()) shape.back() = size;
  describe(output, dtype, shape);
}

void Outputs::laid_out_like(TensorView& output, const TensorView& model) const {
  if (output || !model) return;
  like(output, model);
  std::vector<int> axes(model.rank);
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](int axis) { return model.strides[axis]; });
  int64_t stride = 1;
  for (const int axis : axes) output.strides[axis] = stride, stride *= model.shape[axis];
}

}  // namespace polykern
