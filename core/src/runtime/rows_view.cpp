#include "runtime/rows_view.h"

namespace polykern {

RowsView::RowsView(void* data, DType dtype, int64_t count, int64_t size, int64_t pitch,
                   int64_t stride)
    : count(count), size(size), axes(1), shape{count}, pitches{pitch} {
  elements.data = data;
  elements.dtype = dtype;
  elements.strides[0] = stride;
}

RowsView::RowsView(const TensorView& view, int leading_axes) {
  if (!view) return;
  elements = view;
  count = 1;
  size = leading_axes < view.rank ? view.size(-1) : 1;
  if (size == 1) elements.strides[0] = 1;
  for (int axis = leading_axes - 1; axis >= 0; --axis) {
    count *= view.shape[axis];
    if (view.shape[axis] == 1) continue;
    if (axes && view.strides[axis] == shape[axes - 1] * pitches[axes - 1]) {
      shape[axes - 1] *= view.shape[axis];
    } else {
      shape[axes] = view.shape[axis];
      pitches[axes++] = view.strides[axis];
    }
  }
}

bool RowsView::aligned(int bytes) const {
  const int64_t multiples =
      reinterpret_cast<uintptr_t>(elements.data) | (size | pitch()) * size_of(dtype());
  return even() && stride() == 1 && multiples % bytes == 0;
}

}  // namespace polykern
