// The vector type that CPU kernels are written over, with its loads and stores. Everything here
// has internal linkage, because each kernel file is compiled once for each instruction set.
#pragma once

#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "runtime/isa.h"
#include "runtime/portable.h"

namespace polykern::cpu {
namespace {

constexpr Isa kIsa = Isa::POLYKERN_ISA;
constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

/// The type that arithmetic on stored values of type T is done in.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Real<T>);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<Real<T>, kLanes<T>>::type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;

/// The signed integers as wide as V's lanes, which is also what its comparisons give.
template <class V>
using BitsOf = decltype(V{} < V{});

using Words = VectorOf<uint32_t, kLanes<float>>::type;
using HalfWords = VectorOf<uint16_t, kLanes<float>>::type;

/// One vector's worth of T as it lies in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, HalfWords, Vec<T>>;

template <class V>
POLYKERN_INLINE V splat(LaneOf<V> value) {
  return value - V{};
}

template <class V>
POLYKERN_INLINE V lane_numbers() {
  V numbers;
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(LaneOf<V>); ++lane) numbers[lane] = lane;
  return numbers;
}

template <class T>
POLYKERN_INLINE Vec<T> widen(Stored<T> stored) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
    return Vec<T>(Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(stored))) << 16);
#elif defined(__AVX2__)
    return Vec<T>(Words(_mm256_cvtepu16_epi32(__m128i(stored))) << 16);
#elif defined(__aarch64__)
    return Vec<T>(vshll_n_u16(uint16x4_t(stored), 16));
#else
    return Vec<T>(__builtin_convertvector(stored, Words) << 16);
#endif
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(stored));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(stored));
#elif defined(__aarch64__)
    return Vec<T>(vcvt_f32_f16(float16x4_t(stored)));
#else
    const Words half = __builtin_convertvector(stored, Words);
    const Words shifted = (half & 0x7fff) << 13, exponent = half & 0x7c00;
    const Words subnormal = Words(Vec<T>(shifted | 113 << 23) - 0x1p-14f);
    const Words finite = exponent == 0 ? subnormal : shifted + (112 << 23);
    return Vec<T>((exponent == 0x7c00 ? shifted | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
  } else {
    return stored;
  }
}

/// Rounds to nearest, ties to even.
template <class T>
POLYKERN_INLINE Stored<T> narrow(Vec<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words bits = Words(value);
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, HalfWords);
  } else if constexpr (std::is_same_v<T, Float16>) {
#if defined(__AVX512F__)
    return HalfWords(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return HalfWords(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return HalfWords(vcvt_f16_f32(float32x4_t(value)));
#else
    const Words size = Words(value) & 0x7fffffff;
    // Beside 0.5, one unit in the last place of a float is one subnormal step of a half.
    const Words subnormal = Words(Vec<T>(size) + 0.5f) - 0x3f000000;
    const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words half = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
    return __builtin_convertvector(half | (Words(value) >> 16 & 0x8000), HalfWords);
#endif
  } else {
    return value;
  }
}

template <class T>
POLYKERN_INLINE Vec<T> load(const T* from) {
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof stored);
  return widen<T>(stored);
}

template <class T>
POLYKERN_INLINE void store(T* to, Vec<T> value) {
  const Stored<T> stored = narrow<T>(value);
  std::memcpy(to, &stored, sizeof stored);
}

template <class T>
__attribute__((noinline)) Vec<T> gather(const T* from, int64_t stride, int count) {
  if (stride == 0 && count == kLanes<T>) return splat<Vec<T>>(gather(from, 0, 1)[0]);
  T lanes[kLanes<T>] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

template <class T>
__attribute__((noinline)) void scatter(T* to, int64_t stride, int count, Vec<T> value) {
  T lanes[kLanes<T>];
  store(lanes, value);
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = lanes[lane];
}

/// `count` elements, `stride` apart. The other lanes are zero.
template <class T>
POLYKERN_INLINE Vec<T> load(const T* from, int64_t stride, int count) {
  if (stride == 1 && count == kLanes<T>) [[likely]] {
    return load(from);
  }
#if defined(__AVX512F__)
  if (stride == 1) {
    const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
    if constexpr (sizeof(T) == 2) {
      return widen<T>(Stored<T>(_mm256_maskz_loadu_epi8(bytes, from)));
    } else {
      return Vec<T>(_mm512_maskz_loadu_epi8(bytes, from));
    }
  }
#endif
  return gather(from, stride, count);
}

template <class T>
POLYKERN_INLINE void store(T* to, int64_t stride, int count, Vec<T> value) {
  if (stride == 1 && count == kLanes<T>) [[likely]] {
    return store(to, value);
  }
#if defined(__AVX512F__)
  if (stride == 1) {
    const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
    if constexpr (sizeof(T) == 2) {
      return _mm256_mask_storeu_epi8(to, bytes, __m256i(narrow<T>(value)));
    } else {
      return _mm512_mask_storeu_epi8(to, bytes, __m512i(value));
    }
  }
#endif
  scatter(to, stride, count, value);
}

/// Copies `count` elements as they are.
template <class T>
POLYKERN_INLINE void copy(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                          int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

/// Calls `body` with a value of the type that stores the floating `dtype`.
template <class Body>
POLYKERN_INLINE auto with_float_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::float16:
      return body(Float16{});
    case DType::bfloat16:
      return body(BFloat16{});
    case DType::float64:
      return body(double{});
    case DType::float32:
      return body(float{});
    default:
      unexpected_dtype(dtype);
  }
}

/// One element of a tensor of any floating dtype.
template <int Rank>
POLYKERN_INLINE double load_one(const Strided<Rank>& tensor, int64_t offset) {
  return with_float_type(tensor.dtype, [&]<class T>(T) -> double {
    const T element = static_cast<const T*>(tensor.data)[offset];
    if constexpr (sizeof(T) == 2) {
      return widen<T>(HalfWords{element.bits})[0];
    } else {
      return element;
    }
  });
}

template <int Rank>
POLYKERN_INLINE void store_one(const Strided<Rank>& tensor, int64_t offset, double value) {
  with_float_type(tensor.dtype, [&]<class T>(T) {
    T& element = static_cast<T*>(tensor.data)[offset];
    if constexpr (sizeof(T) == 2) {
      element.bits = narrow<T>(splat<Vec<T>>(value))[0];
    } else {
      element = value;
    }
  });
}

/// Single elements of any floating dtype, for code that serves the CPU and the GPU alike.
struct Access {
  template <int Rank>
  POLYKERN_INLINE static double read(const Strided<Rank>& tensor, int64_t offset) {
    return load_one(tensor, offset);
  }
  template <int Rank>
  POLYKERN_INLINE static void write(const Strided<Rank>& tensor, int64_t offset, double value) {
    store_one(tensor, offset, value);
  }
};

/// `count` elements along the last axis of a tensor of any floating dtype, from `offset` on.
template <class R, int Rank>
Vec<R> load_any(const Strided<Rank>& tensor, int64_t offset, int count) {
  const int64_t stride = tensor.inner_stride();
  return with_float_type(tensor.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Real<T>, R>) {
      return load(static_cast<const T*>(tensor.data) + offset, stride, count);
    } else {
      Vec<R> value{};
      for (int lane = 0; lane < count; ++lane)
        value[lane] = load_one(tensor, offset + lane * stride);
      return value;
    }
  });
}

template <class V, int Rank>
void store_any(const Strided<Rank>& tensor, int64_t offset, int count, V value) {
  const int64_t stride = tensor.inner_stride();
  with_float_type(tensor.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<Vec<T>, V>) {
      store(static_cast<T*>(tensor.data) + offset, stride, count, value);
    } else {
      for (int lane = 0; lane < count; ++lane) {
        store_one(tensor, offset + lane * stride, value[lane]);
      }
    }
  });
}

template <class V>
POLYKERN_INLINE LaneOf<V> sum_of_lanes(V value) {
  if constexpr (sizeof(V) == 2 * sizeof(LaneOf<V>)) {
    return value[0] + value[1];
  } else {
    typename VectorOf<LaneOf<V>, sizeof(V) / sizeof(LaneOf<V>) / 2>::type halves[2];
    std::memcpy(halves, &value, sizeof value);
    return sum_of_lanes(halves[0] + halves[1]);
  }
}

/// One bit for each lane in which a comparison held.
template <class Bits>
POLYKERN_INLINE uint32_t lane_mask(Bits held) {
  constexpr bool single = sizeof(held[0]) == 4;
#if defined(__AVX512F__)
  return single ? _mm512_movepi32_mask(__m512i(held)) : _mm512_movepi64_mask(__m512i(held));
#elif defined(__AVX2__)
  return single ? _mm256_movemask_ps(__m256(held)) : _mm256_movemask_pd(__m256d(held));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < (single ? 4 : 2); ++lane) mask |= held[lane] & 1 << lane;
  return mask;
#endif
}

/// How many lanes a vector fills when `remaining` elements are left.
template <class T>
POLYKERN_INLINE int lanes_for(int64_t remaining) {
  return static_cast<int>(lesser<int64_t>(remaining, kLanes<T>));
}

}  // namespace
}  // namespace polykern::cpu
