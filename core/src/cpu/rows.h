// For CPU kernels whose workers copy rows of any dtype into scratch memory, and compute there.
#pragma once

#include "cpu/vector.h"
#include "runtime/parallel.h"
#include "runtime/rows_view.h"

namespace polykern::cpu {
namespace {

template <class R>
constexpr DType kRealDType = sizeof(R) == 8 ? DType::float64 : DType::float32;

/// Calls `body` with a value of the type that arithmetic is done in.
template <class Body>
POLYKERN_INLINE void with_real_type(DType dtype, const Body& body) {
  dtype == DType::float64 ? body(double{}) : body(float{});
}

/// Calls `body(worker, task)` for each task. No two run at once with the same worker.
template <class Body>
POLYKERN_INLINE void for_each_task(const Context& context, int workers, int64_t tasks,
                                   const Body& body) {
  int64_t next = 0;
  parallel_for(context, workers, workers, [&](int64_t worker) {
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      body(worker, task);
    }
  });
}

/// The row itself, if it is whole, contiguous vectors of R, and otherwise null.
template <class R>
POLYKERN_INLINE R* whole_vectors(const RowsView& rows, int64_t row) {
  const bool fits =
      rows.dtype() == kRealDType<R> && rows.stride() == 1 && rows.size % kLanes<R> == 0;
  return fits ? rows.at<R>(row) : nullptr;
}

/// With zeros in the other lanes.
template <class R>
POLYKERN_INLINE Vec<R> first_lanes(Vec<R> value, int count) {
  return lane_numbers<Vec<R>>() < R(count) ? value : Vec<R>{};
}

/// Fills whole vectors, with zeros past `size`.
template <class R, int Rank>
void read_row(const Strided<Rank>& tensor, int64_t offset, int size, R* to) {
  int i = 0;
  with_float_type(tensor.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Real<T>, R>) {
      const T* from = static_cast<const T*>(tensor.data) + offset;
      const int whole = tensor.inner_stride() == 1 ? size - kLanes<R> : -1;
      for (; i <= whole; i += kLanes<R>) store(to + i, load(from + i));
    }
  });
  for (; i < size; i += kLanes<R>) {
    store(to + i, load_any<R>(tensor, offset + i * tensor.inner_stride(), lanes_for<R>(size - i)));
  }
}

template <class R, int Rank>
void write_row(const Strided<Rank>& tensor, int64_t offset, int size, const R* from) {
  int i = 0;
  with_float_type(tensor.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Real<T>, R>) {
      T* to = static_cast<T*>(tensor.data) + offset;
      const int whole = tensor.inner_stride() == 1 ? size - kLanes<R> : -1;
      for (; i <= whole; i += kLanes<R>) store(to + i, load(from + i));
    }
  });
  for (; i < size; i += kLanes<R>) {
    store_any(tensor, offset + i * tensor.inner_stride(), lanes_for<R>(size - i), load(from + i));
  }
}

template <class R>
POLYKERN_INLINE void read_row(const RowsView& rows, int64_t row, int64_t column, int size, R* to) {
  read_row(rows.elements, rows.offset(row, column), size, to);
}

template <class R>
POLYKERN_INLINE void write_row(const RowsView& rows, int64_t row, int64_t column, int size,
                               const R* from) {
  write_row(rows.elements, rows.offset(row, column), size, from);
}

}  // namespace
}  // namespace polykern::cpu
