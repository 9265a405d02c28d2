// Checkpoints that are mapped from a file may put a CPU tensor at any byte. The core wants whole
// elements, so such a tensor is lent to it as a copy.
#pragma once

#include <cstring>
#include <vector>

#include "polykern/tensor.h"

namespace polykern::bindings {

class AlignedCopy {
 public:
  static bool is_needed(const TensorView& view) {
    return reinterpret_cast<uintptr_t>(view.data) & (size_of(view.dtype) - 1) &&
           view.device.device_type == kDLCPU && view.elements() > 0;
  }

  /// Points `view` at the copy, with the same strides.
  AlignedCopy(TensorView& view, bool written) : original_(view), written_(written) {
    int64_t low = 0, high = 0;
    for (int axis = 0; axis < view.rank; ++axis)
      (view.strides[axis] < 0 ? low : high) += (view.shape[axis] - 1) * view.strides[axis];
    const int64_t size = size_of(view.dtype);
    const char* first = static_cast<const char*>(view.data);
    bytes_.assign(first + low * size, first + (high + 1) * size);
    view.data = copy_ = bytes_.data() - low * size;
  }

  /// Element by element, since the gaps may belong to another argument.
  void write_back() const {
    const int64_t size = size_of(original_.dtype), count = written_ ? original_.elements() : 0;
    for (int64_t element = 0; element < count; ++element) {
      int64_t offset = 0, rest = element;
      for (int axis = original_.rank - 1; axis >= 0; rest /= original_.shape[axis--])
        offset += rest % original_.shape[axis] * original_.strides[axis] * size;
      std::memcpy(static_cast<char*>(original_.data) + offset, copy_ + offset, size);
    }
  }

 private:
  TensorView original_;
  bool written_;
  std::vector<char> bytes_;
  char* copy_;
};

}  // namespace polykern::bindings
