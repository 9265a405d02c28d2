// A chunk of one head in shared memory, for a block with one thread for each of `Keys` channels.
// Beside float16 operands, rows are aligned and move in their own dtype, 16 bytes at a time.
// Anything else moves element by element, and is held as float32.
#pragma once

#include "ops/kda/chunks.cuh"

namespace polykern::kda {

using Column = float[kChunk];

template <class T, int Keys, int ElementBytes>
class alignas(16) StagedTokens {
 public:
  /// Zeros stand outside the chunk.
  __device__ __forceinline__ void fetch(const Strided<4>& tensor, const Piece& chunk, int head,
                                        int size) {
    if (moves_in_pieces(tensor)) {
      return for_each_piece(tensor, chunk, head, size, [&](void* here, void* there, bool present) {
        start_copy(here, present ? there : tensor.data, present);
      });
    }
    const int64_t corner = tensor.offset(chunk.row, chunk.begin, head, threadIdx.x);
    AnyFloat values[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t < chunk.tokens && threadIdx.x < size) {
        values[t] = AnyFloat(tensor, corner + t * tensor.strides[1]);
      }
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) own<float>(t) = values[t].value(tensor.dtype);
  }

  __device__ __forceinline__ void flush(const Strided<4>& tensor, const Piece& chunk, int head,
                                        int size) {
    if constexpr (kScaled<T>) {
      for_each_piece(tensor, chunk, head, size, [](void* here, void* there, bool present) {
        if (present) *static_cast<uint4*>(there) = *static_cast<uint4*>(here);
      });
    } else {
      const int64_t corner = tensor.offset(chunk.row, chunk.begin, head, threadIdx.x);
      for (int t = 0; t < chunk.tokens && threadIdx.x < size; ++t) {
        store_any(tensor, corner + t * tensor.strides[1], own<float>(t));
      }
    }
  }

  /// This thread's channel.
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
  __device__ __forceinline__ static bool moves_in_pieces(const Strided<4>& tensor) {
    return kScaled<T> && (ElementBytes == 2 || tensor.inner_stride() == 1);
  }

  template <class Body>
  __device__ __forceinline__ static void with_held_type(const Strided<4>& tensor,
                                                        const Body& body) {
    if (ElementBytes == 4 && (!moves_in_pieces(tensor) || tensor.dtype == DType::float32)) {
      return body(float{});
    }
    tensor.dtype == DType::bfloat16 ? body(BFloat16{}) : body(Float16{});
  }

  template <class Held>
  __device__ __forceinline__ Held& own(int token) {
    return reinterpret_cast<Held*>(bytes_)[token * Keys + threadIdx.x];
  }

  /// Calls `body(shared address, global address, whether that is inside the chunk)`.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(const Strided<4>& tensor, const Piece& chunk,
                                                 int head, int size, const Body& body) {
    const auto as = [&]<class Word>(Word) {
      Word* corner = tensor.at<Word>(chunk.row, chunk.begin, head, 0);
      gpu::for_each_piece<Word, kChunk, Keys, Keys>([&](int token, int channel) {
        body(reinterpret_cast<Word*>(bytes_) + token * Keys + channel,
             corner + token * tensor.strides[1] + channel, token < chunk.tokens && channel < size);
      });
    };
    ElementBytes == 4 && tensor.dtype == DType::float32 ? as(uint32_t{}) : as(uint16_t{});
  }

  char bytes_[kChunk * Keys * ElementBytes];
};

}  // namespace polykern::kda
