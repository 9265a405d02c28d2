// A chunk of one head in shared memory as float32, for a group of threads that each own `Width` of
// its channels.
#pragma once

#include "ops/kda/gpu/float32/chunks.cuh"

namespace polykern::kda::float32 {

/// The part of a tensor that a chunk of one head covers.
struct Window {
  const Strided<4>& tensor;
  int64_t corner;
  int tokens, channels;
};

template <int Keys, int Width = 1>
class alignas(16) StagedTokens {
 public:
  /// Zeros stand outside the window.
  __device__ __forceinline__ void fetch(const Window& from) {
    const Strided<4>& tensor = from.tensor;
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
        (&own(t))[c] = inside && t < from.tokens ? values[t].value(tensor.dtype) : 0;
      }
    }
  }

  __device__ __forceinline__ void flush(const Window& to) {
    const int64_t first = to.corner + threadIdx.x * to.tensor.inner_stride();
    for (int t = 0; t < to.tokens && threadIdx.x < to.channels; ++t) {
      store_any(to.tensor, first + t * to.tensor.strides[1], own(t));
    }
  }

  __device__ __forceinline__ float* row(int token) { return rows_[token]; }

  /// In this thread's first channel, which is also all that `flush` knows.
  __device__ __forceinline__ float& own(int token) { return rows_[token][own_channel()]; }

 private:
  __device__ __forceinline__ static int own_channel() {
    return threadIdx.x % (Keys / Width) * Width;
  }

  float rows_[kChunk][Keys];
};

}  // namespace polykern::kda::float32
