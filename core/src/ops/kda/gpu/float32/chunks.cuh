// What the chunked kernels for float32 arithmetic share.
//
// A chunk is 16 tokens. With w = beta * k, and the decays multiplied in, it becomes five matrices:
//
//   Q[i] = q[i] decayed from the chunk's start    M[i][j] = q[i] . w[j], decayed from j to i >= j
//   K[i] = k[i] decayed from the chunk's start    L[i][j] = k[i] . w[j], decayed from j to i > j
//   W[j] = w[j] decayed to the chunk's end        D = the whole chunk's decay
//
//   R = (I + L)^-1 (V - K S)       O = Q S + M R        S <- D S + W^T R
//   U = (I + L)^-T (W G + M^T dO)  dV = U               G <- D G + Q^T dO - K^T U
//
// where G is the gradient of S.
#pragma once

#include "ops/kda/gpu/float32/record.cuh"
#include "ops/kda/gpu/float32/slots.cuh"

namespace polykern::kda::float32 {

struct Job : Round {
  Slots chunks, stretches;

  char* records = nullptr;          // [chunk slot, head]
  StoredTile* residuals = nullptr;  // [chunk slot, head, R or U, value tile], transposed
  StoredTile* checkpoints =
      nullptr;  // [stretch slot, head, S or G, value tile, key tile], likewise

  explicit Job(const Round& round)
      : Round(round), chunks(sequences, kChunk), stretches(sequences, kStretch) {}

  __device__ __forceinline__ int64_t entry(int64_t slot, int head) const {
    return slot * round_heads + (head - first_head);
  }

  __device__ __forceinline__ Record& record(int64_t slot, int head) const {
    return *reinterpret_cast<Record*>(records + entry(slot, head) * Record::bytes(padded_keys));
  }

  __device__ __forceinline__ StoredTile* residual(int64_t slot, int head, int direction) const {
    return residuals + (entry(slot, head) * kDirections + direction) * value_tiles();
  }

  __device__ __forceinline__ StoredTile* checkpoint(int64_t slot, int head, int direction) const {
    const int64_t index = entry(slot, head) * kDirections + direction;
    return checkpoints + index * (value_tiles() * key_tiles());
  }
};

/// Starts to copy part of v or dO, from `corner` on, with zeros past its `tokens` and `columns`.
template <int Rows, int Columns>
__device__ __forceinline__ void start_token_copy(Padded<float, Rows, Columns>& to,
                                                 const Strided<4>& from, int64_t corner, int tokens,
                                                 int columns) {
  const float* first = static_cast<const float*>(from.data) + corner;
  const int64_t misfit =
      reinterpret_cast<uintptr_t>(first) / sizeof(float) | from.strides[1] | columns;
  const bool aligned = from.dtype == DType::float32 && from.inner_stride() == 1 && misfit % 4 == 0;
  for_each_piece<float, Rows, Columns, kSlabThreads>([&](int token, int column) {
    const bool present = token < tokens && column < columns;
    if (aligned)
      return start_copy(to.at(token, column), first + (token * from.strides[1] + column), present);
    AnyFloat values[4];
#pragma unroll
    for (int c = 0; present && c < 4; ++c) {
      const int64_t offset = from.offset(0, token, 0, lesser(column + c, columns - 1));
      values[c] = AnyFloat(from, corner + offset);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      *to.at(token, column + c) = column + c < columns ? values[c].value(from.dtype) : 0;
    }
  });
}

// The stages, in the order in which they run. Each is in the file of its name.

void prepare(const Context& context, const Job& job);
void scan(const Context& context, const Job& job);
void contract(const Context& context, const Job& job);
void finish(const Context& context, const Job& job);

}  // namespace polykern::kda::float32
