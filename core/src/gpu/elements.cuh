// Reading and writing floating elements in GPU kernels.
#pragma once

#include "gpu/arch/vendor.cuh"
#include "runtime/portable.h"

namespace polykern::gpu {

/// Calls `body` with a value of the type that stores the 16-bit floating `dtype`.
template <class Body>
void with_half_type(DType dtype, const Body& body) {
  if (dtype == DType::float16) return body(Float16{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  unexpected_dtype(dtype);
}

/// Likewise, with float32 too.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  dtype == DType::float32 ? body(float{}) : with_half_type(dtype, body);
}

/// An element of a small tensor whose dtype is not worth a kernel of its own. It is read as two
/// halves with no branch, so nothing waits for the loads until `value` is called.
struct AnyFloat {
  uint32_t low = 0, high = 0;

  AnyFloat() = default;
  template <int Rank>
  __device__ __forceinline__ AnyFloat(const Strided<Rank>& tensor, int64_t offset) {
    const int wide = tensor.dtype == DType::float32;
    const uint16_t* halves = static_cast<const uint16_t*>(tensor.data) + offset * (1 + wide);
    low = halves[0], high = halves[wide];
  }

  __device__ __forceinline__ float value(DType dtype) const {
    if (dtype == DType::float16) return to_float(float16_of_bits(high));
    return __uint_as_float(high << 16 | (dtype == DType::float32 ? low : 0));
  }
};

template <int Rank>
__device__ __forceinline__ float load_any(const Strided<Rank>& tensor, int64_t offset) {
  return AnyFloat(tensor, offset).value(tensor.dtype);
}

template <int Rank>
__device__ __forceinline__ void store_any(const Strided<Rank>& tensor, int64_t offset,
                                          float value) {
  if (tensor.dtype == DType::float32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.dtype == DType::float16) {
    round_into(static_cast<Float16*>(tensor.data)[offset], value);
  } else {
    round_into(static_cast<BFloat16*>(tensor.data)[offset], value);
  }
}

/// Single elements of any floating dtype, for code that serves the CPU and the GPU alike.
struct Access {
  template <int Rank>
  __device__ static float read(const Strided<Rank>& tensor, int64_t offset) {
    return load_any(tensor, offset);
  }
  template <int Rank>
  __device__ static void write(const Strided<Rank>& tensor, int64_t offset, float value) {
    store_any(tensor, offset, value);
  }
};

template <int Bytes>
struct WordOf;
template <>
struct WordOf<1> {
  using type = uint8_t;
};
template <>
struct WordOf<2> {
  using type = uint16_t;
};
template <>
struct WordOf<4> {
  using type = uint32_t;
};
template <>
struct WordOf<8> {
  using type = uint2;
};
template <>
struct WordOf<16> {
  using type = uint4;
};

/// Neighbouring elements that move in one instruction.
template <class T, int Count>
struct Pack {
  using Word = typename WordOf<sizeof(T) * Count>::type;
  Word word;

  __device__ __forceinline__ static Pack load(const T* from) {
    return {*reinterpret_cast<const Word*>(from)};
  }
  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Word*>(to) = word; }

  __device__ __forceinline__ static Pack of(const float* values) {
    T elements[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) round_into(elements[i], values[i]);
    Pack pack;
    memcpy(&pack.word, elements, sizeof word);
    return pack;
  }

  __device__ __forceinline__ void unpack(float* values) const {
    T elements[Count];
    memcpy(elements, &word, sizeof word);
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = to_float(elements[i]);
  }
};

/// The most elements, up to 16 bytes, that packs along the last axis of every view can hold, if
/// their number must also divide `length`.
template <int Rank>
int widest_pack(std::initializer_list<Strided<Rank>> views, int64_t length) {
  const int64_t bytes = size_of(views.begin()->dtype);
  int64_t multiples = 16 / bytes | length;
  for (const Strided<Rank>& view : views) {
    if (!view) continue;
    if (view.inner_stride() != 1) return 1;
    multiples |= reinterpret_cast<uintptr_t>(view.data) / bytes;
    for (int axis = 0; axis + 1 < Rank; ++axis) multiples |= view.strides[axis];
  }
  return multiples & -multiples;
}

/// An integer that sorts as the number does, with -0 equal to 0. It is at least 2.
__device__ __forceinline__ uint32_t sort_key(float number) {
  const uint32_t bits = __float_as_uint(number + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

/// Calls `body` with `width` as a constant. It is a power of two up to `Widest`.
template <int Widest, class Body>
void with_pack_width(int width, const Body& body) {
  if constexpr (Widest > 1) {
    if (width < Widest) return with_pack_width<Widest / 2>(width, body);
  }
  body(std::integral_constant<int, Widest>{});
}

/// Calls `body` with a value of the type that stores `dtype`, and with `width` as a constant.
template <class Body>
void with_float_pack(DType dtype, int width, const Body& body) {
  with_float_type(dtype, [&]<class T>(T) {
    with_pack_width<16 / sizeof(T)>(width, [&](auto constant) { body(T{}, constant); });
  });
}

}  // namespace polykern::gpu
