#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <initializer_list>

#include "polykern/visibility.h"

namespace POLYKERN_PUBLIC polykern {

enum class DType : uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  uint8,
  int32,
  int64,
  bool8
};

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t sizes[] = {2, 2, 4, 8, 1, 1, 4, 8, 1};
  return sizes[static_cast<int>(dtype)];
}

/// A strided tensor that somebody else owns. Strides count elements and may be zero or negative.
/// A default-constructed view stands for an argument that was left out.
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DLDevice device = {kDLCPU, 0};
  DType dtype = DType::float32;
  int rank = -1;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];

  TensorView() {}
  /// Throws TypeError for a dtype, and ValueError for a rank, that no operator takes.
  TensorView(const DLTensor& tensor);
  /// A contiguous tensor.
  TensorView(void* data, DType dtype, std::initializer_list<int64_t> shape,
             DLDevice device = {kDLCPU, 0});

  constexpr explicit operator bool() const { return rank >= 0; }

  /// Negative axes count from the end. An axis before the first has size 1 and stride 0, so that
  /// `[T,C]` reads as `[1,T,C]`.
  constexpr int64_t size(int axis) const {
    return axis + rank < 0 ? 1 : shape[axis < 0 ? axis + rank : axis];
  }
  constexpr int64_t stride(int axis) const {
    return axis + rank < 0 ? 0 : strides[axis < 0 ? axis + rank : axis];
  }

  constexpr int64_t elements() const {
    int64_t count = rank >= 0;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }
};

/// A tensor in an operator's argument struct. The type says how the operator uses it.
template <bool Written, bool Optional>
struct Argument : TensorView {
  static constexpr bool written = Written;
  static constexpr bool optional = Optional;

  Argument() {}
  Argument(const TensorView& view) : TensorView(view) {}
  Argument(const DLTensor& tensor) : TensorView(tensor) {}
};

using Input = Argument<false, false>;
using OptionalInput = Argument<false, true>;
using Output = Argument<true, false>;
using OptionalOutput = Argument<true, true>;

}  // namespace POLYKERN_PUBLIC polykern
