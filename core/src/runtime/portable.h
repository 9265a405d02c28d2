// What code shared by the CPU and the GPU kernels builds on.
#pragma once

#include <cstdint>

#include "polykern/tensor.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define POLYKERN_INLINE __host__ __device__ __forceinline__
#define POLYKERN_KERNEL_INLINE __device__ __forceinline__
#else
// Always inlined, so that no copy built for one instruction set can be linked into another.
#define POLYKERN_INLINE inline __attribute__((always_inline))
#define POLYKERN_KERNEL_INLINE POLYKERN_INLINE
#endif

namespace polykern {

template <class T>
POLYKERN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
POLYKERN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
POLYKERN_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

POLYKERN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Lets queued work depend on a count that only the device knows.
struct Condition {
  const int64_t* count = nullptr;
  int64_t above = 0;

  POLYKERN_INLINE bool holds() const { return !count || *count > above; }
};

/// Ends a switch on a dtype that the declarations should have refused.
[[noreturn]] void unexpected_dtype(DType dtype);

/// The last `Rank` axes of a tensor, small enough to pass to a kernel. Absent or empty if null.
template <int Rank>
struct Strided {
  void* data;
  int64_t strides[Rank];
  DType dtype;

  Strided() = default;
  POLYKERN_INLINE Strided(const TensorView& view)
      : data(view.elements() ? view.data : nullptr), dtype(view.dtype) {
    for (int axis = 0; axis < Rank; ++axis) {
      // Axes of size 1 broadcast.
      strides[axis] = view.size(axis - Rank) == 1 ? 0 : view.stride(axis - Rank);
    }
  }

  /// With an axis of size 1 before axis `place`.
  POLYKERN_INLINE Strided<Rank + 1> unsqueezed(int place) const {
    Strided<Rank + 1> wider;
    wider.data = data, wider.dtype = dtype, wider.strides[place] = 0;
    for (int axis = 0; axis < Rank; ++axis) wider.strides[axis + (axis >= place)] = strides[axis];
    return wider;
  }

  POLYKERN_INLINE explicit operator bool() const { return data != nullptr; }
  POLYKERN_INLINE int64_t inner_stride() const { return strides[Rank - 1]; }

  template <class... Index>
  POLYKERN_INLINE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) == Rank);
    int64_t sum = 0;
    int axis = 0;
    ((sum += static_cast<int64_t>(index) * strides[axis++]), ...);
    return sum;
  }

  template <class T, class... Index>
  POLYKERN_INLINE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  /// An element of an int32 or int64 tensor.
  template <class... Index>
  POLYKERN_INLINE int64_t integer(Index... index) const {
    return dtype == DType::int32 ? *at<int32_t>(index...) : *at<int64_t>(index...);
  }
};

}  // namespace polykern
