#pragma once

#include "runtime/portable.h"

namespace polykern {

/// A tensor of any rank as `count` rows of `size` elements. Absent or empty if null.
struct RowsView {
  Strided<1> elements = {};
  int64_t count = 0, size = 0;
  /// The axes that number the rows, innermost first, merged where their strides allow.
  int axes = 0;
  int64_t shape[TensorView::kMaxRank] = {}, pitches[TensorView::kMaxRank] = {};

  RowsView() = default;
  /// The rows lie along the last axis.
  explicit RowsView(const TensorView& view) : RowsView(view, view.rank - 1) {}
  RowsView(void* data, DType dtype, int64_t count, int64_t size, int64_t pitch, int64_t stride = 1);
  /// Each element is a row.
  static RowsView column(const TensorView& view) { return {view, view.rank}; }

  POLYKERN_INLINE explicit operator bool() const { return elements.data != nullptr; }
  POLYKERN_INLINE DType dtype() const { return elements.dtype; }
  POLYKERN_INLINE int64_t stride() const { return elements.strides[0]; }
  /// Whether all rows are `pitch` apart.
  POLYKERN_INLINE bool even() const { return axes <= 1; }
  POLYKERN_INLINE int64_t pitch() const { return pitches[0]; }

  /// A single row serves for every row.
  POLYKERN_INLINE int64_t offset(int64_t row, int64_t column = 0) const {
    int64_t sum = column * stride();
    int axis = 0;
    for (; axis + 1 < axes; row /= shape[axis++]) sum += row % shape[axis] * pitches[axis];
    return sum + row * pitches[axis];
  }

  template <class T>
  POLYKERN_INLINE T* at(int64_t row, int64_t column = 0) const {
    return static_cast<T*>(elements.data) + offset(row, column);
  }

  /// Of even rows.
  RowsView transposed() const { return {elements.data, dtype(), size, count, stride(), pitch()}; }
  /// Whether rows are even and contiguous, and begin and end at multiples of `bytes`.
  bool aligned(int bytes) const;

 private:
  RowsView(const TensorView& view, int leading_axes);
};

}  // namespace polykern
