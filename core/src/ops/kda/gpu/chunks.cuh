// What the chunked GPU kernels share. docs/kda_design.md derives them.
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
// where G is the gradient of S. The operand type T is float16, scaled as units.cuh says, or float.
#pragma once

#include "gpu/runtime/launch.cuh"
#include "ops/kda/gpu/math.cuh"
#include "ops/kda/gpu/record.cuh"
#include "ops/kda/gpu/slots.cuh"
#include "ops/kda/gpu/units.cuh"

namespace polykern::kda {

/// The backward pass keeps S and G at both ends of each stretch of this many chunks.
constexpr int kStretchChunks = 4;
constexpr int kStretch = kChunk * kStretchChunks;
constexpr int kSlabThreads = kSlabTiles * kTileLanes;

template <class T>
constexpr bool kScaled = std::is_same_v<T, Float16>;

enum Direction { kForward, kReverse, kDirections };

/// One run of the kernels, over a range of value heads.
struct Round : Inputs {
  Strided<4> out = {}, final_state = {};
  Gradients grads = {};
  bool backward = false;

  int padded_keys, padded_values;
  int first_head = 0, round_heads = 0;
  Slots chunks, stretches;
  Spans spans = {};

  Survey* surveys = nullptr;  // [sequence, value head]
  /// If set, only the marked [sequence, query head] are computed.
  const uint8_t* marks = nullptr;
  const int* any_marked = nullptr;

  char* records;           // [chunk slot, head]
  void* residuals;         // [chunk slot, head, R or U, value tile], transposed
  void* checkpoints;       // [stretch slot, head, S or G, value tile, key tile], transposed
  float* summaries;        // [boundary, head, direction, value and then key, key]
  float2* parameter_sums;  // [stretch slot, value head, key]: of dt_bias and A_log

  explicit Round(const Inputs& in) : Inputs(in) {}

  POLYKERN_INLINE int key_tiles() const { return padded_keys / kTile; }
  POLYKERN_INLINE int value_tiles() const { return padded_values / kTile; }
  POLYKERN_INLINE int directions() const { return backward ? 2 : 1; }

  __device__ __forceinline__ bool wants(int64_t sequence, int head) const {
    return !marks || marks[sequence * heads + head / group];
  }

  __device__ __forceinline__ Survey& survey(int64_t sequence, int head) const {
    return surveys[sequence * value_heads + head];
  }

  template <class T>
  __device__ __forceinline__ Units units(int64_t sequence, int head) const {
    if constexpr (kScaled<T>) return Units(*this, survey(sequence, head));
    return {};
  }

  __device__ __forceinline__ int64_t entry(int64_t slot, int head) const {
    return slot * round_heads + (head - first_head);
  }

  template <class T>
  __device__ __forceinline__ Record<T>& record(int64_t slot, int head) const {
    return *reinterpret_cast<Record<T>*>(records +
                                         entry(slot, head) * Record<T>::bytes(padded_keys));
  }

  template <class T>
  __device__ __forceinline__ StoredTile<T>* residual(int64_t slot, int head, int direction) const {
    const int64_t index = entry(slot, head) * kDirections + direction;
    return static_cast<StoredTile<T>*>(residuals) + index * value_tiles();
  }

  template <class T>
  __device__ __forceinline__ StoredTile<T>* checkpoint(int64_t slot, int head,
                                                       int direction) const {
    const int64_t index = entry(slot, head) * kDirections + direction;
    return static_cast<StoredTile<T>*>(checkpoints) + index * (value_tiles() * key_tiles());
  }

  __device__ __forceinline__ FloatRows summary(int64_t boundary, int head, int direction) const {
    const int64_t index = entry(boundary, head) * directions() + direction;
    return {summaries + index * ((padded_values + padded_keys) * padded_keys), padded_keys};
  }
};

/// A kernel's parameters: the round, and how many items of work its blocks share.
struct Job : Round {
  uint32_t items;
  bool summarising;
};

/// Marked work is rare, so a small grid looks for it. Otherwise each item has its own block.
inline void launch_job(const Context& context, void (*kernel)(Job), const Round& round,
                       int64_t items, int threads, size_t shared_bytes = 0,
                       bool summarising = false) {
  // An odd number, so that one head's items spread over all the blocks.
  const int64_t blocks =
      round.marks ? lesser<int64_t>(items, 4 * multiprocessor_count() + 1) : items;
  launch(context, kernel, {blocks, dim3(threads), shared_bytes},
         Job{round, static_cast<uint32_t>(items), summarising});
}

template <class T, class Body>
__device__ __forceinline__ void for_each_item(const Job& job, const Body& body) {
  if constexpr (kScaled<T>) {
    body(blockIdx.x);
  } else if (!job.marks || *job.any_marked) {
    for (uint32_t item = blockIdx.x; item < job.items; item += gridDim.x) {
      body(item);
      __syncthreads();
    }
  }
}

/// Returns `number % count`, and leaves the quotient in `number`.
__device__ __forceinline__ int split_off(uint32_t& number, uint32_t count) {
  const uint32_t whole = number;
  number /= count;
  return whole - number * count;
}

/// Starts to copy part of v or dO, from `corner` on, with zeros past its `tokens` and `columns`.
/// Beside float16 operands it keeps its own dtype.
template <class T, int Rows, int Columns>
__device__ __forceinline__ void start_token_copy(Padded<T, Rows, Columns>& to,
                                                 const Strided<4>& from, int64_t corner, int tokens,
                                                 int columns) {
  const T* first = static_cast<const T*>(from.data) + corner;
  const int64_t misfit = reinterpret_cast<uintptr_t>(first) / sizeof(T) | from.strides[1] | columns;
  const bool aligned = from.dtype == DType::float32 && from.inner_stride() == 1 && misfit % 4 == 0;
  for_each_piece<T, Rows, Columns, kSlabThreads>([&](int token, int column) {
    const bool present = token < tokens && column < columns;
    if (kScaled<T> || aligned) {
      start_copy(to.at(token, column), first + (token * from.strides[1] + column), present);
    } else if constexpr (!kScaled<T>) {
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
    }
  });
}

/// Calls `body` with the padded key size as a constant.
template <class Body>
void with_key_size(const Round& round, const Body& body) {
  if (round.padded_keys == 64) return body(std::integral_constant<int, 64>{});
  if (round.padded_keys == 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, 256>{});
}

// The stages, in the order in which they run. Each is in the file of its name.

void survey(const Context& context, const Round& round);
template <class T>
void prepare(const Context& context, const Round& round);
template <class T>
void scan(const Context& context, const Round& round, bool summarising);
void compose(const Context& context, const Round& round);
template <class T>
void contract(const Context& context, const Round& round);
template <class T>
void finish(const Context& context, const Round& round);
/// In survey.cu. Marks the heads on which float16 operands fell short.
void judge(const Context& context, const Round& round, uint8_t* marks, int* any_marked);
void sum_parameters(const Context& context, const Round& round);

}  // namespace polykern::kda
