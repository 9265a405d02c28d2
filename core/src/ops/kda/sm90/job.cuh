// The chunked kernels for bfloat16 heads of 64 and 128 on Hopper. They have the stages of
// tensor_cores/job.cuh, but a scan's turn takes 32 tokens, so that it splits the state half as
// often. With X = A T and Z = P T, where T = (I + beta A)^-1, a turn does
//
//   forward:  Y = V + read (K S)    E = Y - X (beta Y)    O = query (Q S) + Z (beta Y)
//             S <- D S + W^T (write E)
//   reverse:  Y = read (W G)        U = Y - X^T (beta Y) + Z^T dO
//             G <- D G + Q^T (query dO) + K^T (write U)
#pragma once

#include "gpu/arch/sm90/panels.cuh"
#include "ops/kda/sm90/record_order.cuh"

namespace polykern::kda::sm90 {

constexpr int kMostSize = 128;
/// Of the records, on an SM.
constexpr int kWarpsByChannel = 8, kWarpsByHead = 10;

/// Of each token. `read` and `write` come once for each direction.
enum Factor {
  kQueryFactor,
  kBetaFactor,
  kReadFactor,
  kWriteFactor,
  kReverseReadFactor,
  kReverseWriteFactor,
  kDecayFactor,  // Of the whole turn, where a head has one gate.
  kQueryNorm,
  kKeyNorm,
  kFactors
};

/// A token's columns of -X and Z, as their high parts and then their low ones, interleaved.
constexpr int kColumnPieces = 2 * 2 * kTurn / 8;

/// A token's E or U in 16 values, as its high part and then its low one. The pieces change places
/// by the token's run of 8 in its turn.
struct alignas(16) Residual {
  uint4 pieces[4];
};

/// A checkpoint's tile is as the scan holds it, with a row for each value.
struct Job : tensor_cores::Job {
  uint4* columns = nullptr;   // [head, piece, token]
  float* factors = nullptr;   // [head, factor, token]
  Residual* parts = nullptr;  // [head, direction, value tile, token]

  Checkpoint* spare_checkpoints = nullptr;  // [crew, direction, ...]: for the caller's states.
  RecordOrder order = {};

  using tensor_cores::Job::Job;

  int64_t gradient_blocks() const {
    return lesser<int64_t>(schedule.most[Schedule::kStretches] * (round_heads / group),
                           multiprocessor_count());
  }

  __device__ __forceinline__ bool has_wide_gates() const { return g.dtype == DType::float32; }
  __device__ __forceinline__ int gate_bytes() const { return has_wide_gates() ? 4 : 2; }
  __device__ __forceinline__ uint4* column(int head, int piece, int64_t token) const {
    return columns + ((head - first_head) * kColumnPieces + piece) * tokens() + token;
  }
  __device__ __forceinline__ float* factor(int head, int which, int64_t token) const {
    return factors + ((head - first_head) * kFactors + which) * tokens() + token;
  }
  __device__ __forceinline__ Residual* part(int head, int direction, int tile,
                                            int64_t token) const {
    return parts +
           (((head - first_head) * kDirections + direction) * value_tiles() + tile) * tokens() +
           token;
  }
};

/// Sets the order of the records, and the slabs of a scan without spans.
void plan(Job& job);

// The stages, in the order in which they run.

void records_by_channel(const Context& context, const Job& job);
void records_by_head(const Context& context, const Job& job);
template <int Size>
void start_scan(const Context& context, const Job& job);
template <int Size>
void start_gradients_by_channel(const Context& context, const Job& job);
template <int Size>
void start_gradients_by_head(const Context& context, const Job& job);

}  // namespace polykern::kda::sm90
