// A run is the few neighbouring elements that one thread of a memory-bound kernel takes. Kernels
// are written once over `Run<T>`. With T = AnyFloat, a run is one element of any dtype and layout.
#pragma once

#include "gpu/pairs.cuh"
#include "runtime/rows_view.h"

namespace polykern::gpu {

template <class T>
constexpr bool kIsAny = std::is_same_v<T, AnyFloat>;
/// The elements of T in `Bytes`.
template <class T, int Bytes = 16>
constexpr int kRunSize = kIsAny<T> ? 1 : Bytes / sizeof(T);

template <class T, int Size = kRunSize<T>>
struct Run {
  static constexpr int kPack = lesser<int>(Size, kRunSize<T>);
  Pack<T, kPack> packs[Size / kPack];

  template <int Rank>
  __device__ __forceinline__ static Run load(const Strided<Rank>& tensor, int64_t row,
                                             int64_t column) {
    const T* from = static_cast<const T*>(tensor.data) + row + column;
    Run run;
#pragma unroll
    for (int i = 0; i < Size / kPack; ++i) run.packs[i] = Pack<T, kPack>::load(from + i * kPack);
    return run;
  }

  template <int Rank>
  __device__ __forceinline__ void store(const Strided<Rank>& tensor, int64_t row,
                                        int64_t column) const {
    T* to = static_cast<T*>(tensor.data) + row + column;
#pragma unroll
    for (int i = 0; i < Size / kPack; ++i) {
      // The compiler would split a plain store of 8 bytes in two.
      if constexpr (sizeof packs[i] == 8) {
        store_streaming(reinterpret_cast<decltype(packs[i].word)*>(to + i * kPack), packs[i].word);
      } else {
        packs[i].store(to + i * kPack);
      }
    }
  }

  __device__ __forceinline__ static Run of(const float (&values)[Size], DType) {
    Run run;
#pragma unroll
    for (int i = 0; i < Size / kPack; ++i)
      store_pairs<kPack>(reinterpret_cast<T*>(run.packs + i), values + i * kPack);
    return run;
  }

  __device__ __forceinline__ void unpack(float (&values)[Size]) const {
#pragma unroll
    for (int i = 0; i < Size / kPack; ++i)
      load_pairs<kPack>(reinterpret_cast<const T*>(packs + i), values + i * kPack);
  }
};

template <>
struct Run<AnyFloat, 1> {
  float value;

  template <int Rank>
  __device__ __forceinline__ static Run load(const Strided<Rank>& tensor, int64_t row,
                                             int64_t column) {
    return {load_any(tensor, row + column * tensor.inner_stride())};
  }

  template <int Rank>
  __device__ __forceinline__ void store(const Strided<Rank>& tensor, int64_t row,
                                        int64_t column) const {
    store_any(tensor, row + column * tensor.inner_stride(), value);
  }

  __device__ __forceinline__ static Run of(const float (&values)[1], DType dtype) {
    Float16 half;
    BFloat16 brain;
    round_into(half, values[0]), round_into(brain, values[0]);
    return {dtype == DType::float32   ? values[0]
            : dtype == DType::float16 ? to_float(half)
                                      : to_float(brain)};
  }

  __device__ __forceinline__ void unpack(float (&values)[1]) const { values[0] = value; }
};

/// `row` is an offset, and `column` an index.
template <class T, int Size, int Rank>
__device__ __forceinline__ void store_run(const Strided<Rank>& tensor, int64_t row, int64_t column,
                                          const float (&values)[Size]) {
  if constexpr (kIsAny<T>) {
    Run<T>{values[0]}.store(tensor, row, column);
  } else {
    Run<T, Size>::of(values, tensor.dtype).store(tensor, row, column);
  }
}

/// `rows.offset(row)` in far less code, for rows that have whole runs of T.
template <class T>
__device__ __forceinline__ int64_t offset_of(const RowsView& rows, int64_t row) {
  if (kIsAny<T>) return rows.offset(row);
  if (__builtin_expect(rows.even(), 1)) return row * rows.pitch();
  int64_t sum = 0;
  uint32_t rest = row;
#pragma unroll 1
  for (int axis = 0; axis < rows.axes; rest /= uint32_t(rows.shape[axis++]))
    sum += rest % uint32_t(rows.shape[axis]) * rows.pitches[axis];
  return sum;
}

/// Whether all rows are made of aligned runs of `size`. An absent tensor's are.
inline bool has_whole_runs(const RowsView& rows, int size) {
  if (!rows) return true;
  if (!rows.even() && rows.count > UINT32_MAX) return false;
  const int64_t bytes = size_of(rows.dtype());
  int64_t multiples = rows.size;
  for (int axis = 0; axis < rows.axes; ++axis) multiples |= rows.pitches[axis];
  return rows.stride() == 1 && multiples % size == 0 &&
         reinterpret_cast<uintptr_t>(rows.elements.data) % lesser<int64_t>(size * bytes, 16) == 0;
}

/// A parameter of any dtype and layout. It stays in the cache, so each use reads it again.
struct Parameter {
  Strided<1> elements;
  bool aligned;

  Parameter(const Strided<1>& elements = {})
      : elements(elements),
        aligned(elements.inner_stride() == 1 &&
                reinterpret_cast<uintptr_t>(elements.data) % 16 == 0) {}

  __device__ __forceinline__ explicit operator bool() const { return bool(elements); }

  /// It is fastest if its dtype is T's or float32.
  template <class T, int Size>
  __device__ __forceinline__ void read(int64_t column, float (&values)[Size]) const {
    if constexpr (!kIsAny<T>) {
      constexpr DType kHalf = std::is_same_v<T, Float16> ? DType::float16 : DType::bfloat16;
      if (sizeof(T) == 2 && aligned && elements.dtype == kHalf)
        return Run<T, Size>::load(elements, 0, column).unpack(values);
      if (aligned && elements.dtype == DType::float32)
        return Run<float, Size>::load(elements, 0, column).unpack(values);
    }
#pragma unroll 1
    for (int i = 0; i < Size; ++i) {
      // Shifting keeps the values in registers, and the loop small.
#pragma unroll
      for (int j = 0; j + 1 < Size; ++j) values[j] = values[j + 1];
      values[Size - 1] = load_any(elements, elements.offset(column + i));
    }
  }
};

/// Calls `body` with a value of the type that stores `dtype`, or with an AnyFloat unless `whole`.
template <class Body>
void with_run_type(DType dtype, bool whole, const Body& body) {
  whole ? with_float_type(dtype, body) : body(AnyFloat{});
}

}  // namespace polykern::gpu
