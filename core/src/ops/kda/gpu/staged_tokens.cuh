// A chunk of one head in shared memory, for a group of threads that each own `Width` of its
// channels.
// Beside float16 operands, rows are aligned and move in their own dtype, 16 bytes at a time.
// Anything else moves element by element, and is held as float32.
#pragma once

#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {

using Column = float[kChunk];

/// The part of a tensor that a chunk of one head covers.
struct Window {
  const Strided<4>& tensor;
  int64_t corner;
  int tokens, channels;
};

template <class T, int Keys, int ElementBytes, int Width = 1>
class alignas(16) StagedTokens {
  static constexpr int kThreads = Keys / Width;

 public:
  /// Zeros stand outside the window.
  __device__ __forceinline__ void fetch(const Window& from) {
    const Strided<4>& tensor = from.tensor;
    if (moves_in_pieces(tensor)) {
      return for_each_piece(
          from, [&](void* here, void* there, bool present) { start_copy(here, there, present); });
    }
    AnyFloat values[kChunk];
#pragma unroll 1
    for (int c = 0; c < Width; ++c) {
      const bool inside = own_channel() + c < from.channels;
      if (inside && (c == 0 || tensor.inner_stride() != 0)) {
        const int64_t first = from.corner + (own_channel() + c) * tensor.inner_stride();
#pragma unroll
        for (int t = 0; t < kChunk; ++t) {
          values[t] = AnyFloat(tensor, first + lesser(t, from.tokens - 1) * tensor.strides[1]);
        }
      }
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        (&own<float>(t))[c] = inside && t < from.tokens ? values[t].value(tensor.dtype) : 0;
      }
    }
  }

  __device__ __forceinline__ void flush(const Window& to) {
    if constexpr (kScaled<T>) {
      for_each_piece(to, [](void* here, void* there, bool present) {
        const uint4 piece = *static_cast<uint4*>(here);
        if (present) *static_cast<uint4*>(there) = piece;
      });
    } else {
      const int64_t first = to.corner + threadIdx.x * to.tensor.inner_stride();
      for (int t = 0; t < to.tokens && threadIdx.x < to.channels; ++t) {
        store_any(to.tensor, first + t * to.tensor.strides[1], own<float>(t));
      }
    }
  }

  /// Calls `body` with a value of the type in which `tensor` is held.
  template <class Body>
  __device__ __forceinline__ static void with_held_type(const Strided<4>& tensor,
                                                        const Body& body) {
    if (ElementBytes == 4 && (!moves_in_pieces(tensor) || tensor.dtype == DType::float32)) {
      return body(float{});
    }
    tensor.dtype == DType::bfloat16 ? body(BFloat16{}) : body(Float16{});
  }

  template <class Held>
  __device__ __forceinline__ Held* row(int token) {
    return reinterpret_cast<Held*>(bytes_) + token * Keys;
  }

  /// In this thread's first channel, which is also all that `read`, `write` and `flush` know.
  template <class Held>
  __device__ __forceinline__ Held& own(int token) {
    return row<Held>(token)[own_channel()];
  }

  __device__ __forceinline__ void read(const Strided<4>& tensor, Column& to) {
    with_held_type(tensor, [&]<class Held>(Held) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) to[t] = to_float(own<Held>(t));
    });
  }

  __device__ __forceinline__ void write(const Strided<4>& tensor, const Column& from) {
    with_held_type(tensor, [&]<class Held>(Held) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) round_into(own<Held>(t), from[t]);
    });
  }

 private:
  __device__ __forceinline__ static int own_channel() { return threadIdx.x % kThreads * Width; }

  __device__ __forceinline__ static bool moves_in_pieces(const Strided<4>& tensor) {
    return kScaled<T> && (ElementBytes == 2 || tensor.inner_stride() == 1);
  }

  /// Calls `body(shared address, global address, whether that is inside the window)`.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(const Window& window, const Body& body) {
    const auto as = [&]<class Word>(Word) {
      constexpr int kAcross = Keys * sizeof(Word) / 16, kDown = kThreads / kAcross;
      const int thread = threadIdx.x % kThreads, token = thread / kAcross;
      const int channel = thread % kAcross * (16 / sizeof(Word));
      const int tokens = channel < window.channels ? window.tokens - token : 0;
      const int64_t pitch = window.tensor.strides[1] * int64_t{sizeof(Word)};
      char* there = reinterpret_cast<char*>(static_cast<Word*>(window.tensor.data) + window.corner +
                                            channel) +
                    token * pitch;
#pragma unroll
      for (int first = 0; first < kChunk; first += kDown, there += kDown * pitch) {
        body(bytes_ + (first * kAcross + thread) * 16, there, first < tokens);
      }
    };
    ElementBytes == 4 && window.tensor.dtype == DType::float32 ? as(uint32_t{}) : as(uint16_t{});
  }

  char bytes_[kChunk * Keys * ElementBytes];
};

}  // namespace polykern::kda
