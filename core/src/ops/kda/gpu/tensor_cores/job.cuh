// What the chunked kernels on tensor cores share. Every operand is split bfloat16, and q and k
// enter raw: their norms, beta and a head's one gate are factors of each token.
//
// All that passes between the stages is indexed by token, so the workspace follows the tokens.
#pragma once

#include "ops/kda/gpu/schedule.cuh"
#include "ops/kda/gpu/tensor_cores/checkpoint.cuh"

#if POLYKERN_CUDA
#include "gpu/arch/cuda/tensor_map.cuh"
#endif

namespace polykern::kda::tensor_cores {

/// A token's row of its chunk's record, for one direction: its factors, and then its rows of two
/// split 16 x 16 matrices. With Q, K and W as in the design, a scan does
///
///   forward:  Y = V + read (K S)    E = solve Y    O = query (Q S) + scores Y
///             S <- D S + W^T (write E)
///   reverse:  U = solve^T read (W G) + scores^T dO
///             G <- D G + Q^T (query dO) + K^T (write U)
///
/// E is the residual before beta, and beta U is the gradient of v.
struct alignas(16) Factors {
  float query, read, write;
  float decay;  // Of the whole chunk, where a head has one gate.
};
constexpr int kSolveColumn = 8, kScoresColumn = kSolveColumn + 2 * kTile;
/// Of 16 bytes, with the scores and without.
constexpr int kRecordPieces = 9, kShortRecordPieces = 5;

/// A token's U and E in 16 value columns, each as its high part and then its low one. The pieces
/// are swizzled as in a panel, by the token's place in its chunk.
struct alignas(16) Residuals {
  uint4 pieces[8];
};
constexpr int kGradResidualColumn = 0, kResidualColumn = 2 * kTile;

struct Job : Round {
  Schedule schedule;
  /// A kernel's pipeline: its stages, and how many turns its copies run ahead.
  int stages = 0, lookahead = 0;
  int slabs = 0;  // That a block of the scan takes.

  uint4* records[kDirections] = {};   // [head, token, piece]
  float2* norms = nullptr;            // [head, token]: the factors that normalise q and k.
  Residuals* residuals = nullptr;     // [head, value tile, token]
  Checkpoint* checkpoints = nullptr;  // [boundary, head, direction, value tile, key tile]

  Job(const Round& round, const Schedule& schedule) : Round(round), schedule(schedule) {}

  POLYKERN_INLINE int64_t tokens() const { return sequences.rows * sequences.length; }
  POLYKERN_INLINE bool is_bfloat16() const { return q.dtype == DType::bfloat16; }
  POLYKERN_INLINE int record_pieces(int direction) const {
    return backward && direction == kForward ? kShortRecordPieces : kRecordPieces;
  }

  __device__ __forceinline__ int64_t token_at(int64_t row, int64_t step) const {
    return row * sequences.length + step;
  }
  __device__ __forceinline__ int64_t entry(int head, int64_t token) const {
    return (head - first_head) * tokens() + token;
  }
  __device__ __forceinline__ uint4* record(int head, int64_t token, int direction) const {
    return records[direction] + entry(head, token) * record_pieces(direction);
  }
  __device__ __forceinline__ Residuals* residual(int head, int64_t token, int tile) const {
    return residuals + ((head - first_head) * value_tiles() + tile) * tokens() + token;
  }
  /// Between two stretches of a sequence, the second of which starts at `token`. No two of those
  /// fall in the same 64 tokens.
  __device__ __forceinline__ Checkpoint* checkpoint(int head, int64_t token, int direction) const {
    return checkpoints + token / kStretch * checkpoint_pitch() +
           int64_t{(head - first_head) * kDirections + direction} * checkpoints_each();
  }
  POLYKERN_INLINE int checkpoints_each() const { return value_tiles() * key_tiles(); }
  POLYKERN_INLINE int64_t checkpoint_pitch() const {
    return int64_t{round_heads} * kDirections * checkpoints_each();
  }
};

/// The element of a tile for one of a lane's four columns, and one of its two rows.
__device__ __forceinline__ int element(int column, int row) {
  return column % 2 + 2 * row + column / 2 % 2 * 4;
}

/// In a form that the compiler knows the team's lanes to share.
__device__ __forceinline__ int uniform_team() { return team_shuffle(tile_team(), 0); }

/// Before a lane's own, after it, and all.
struct RunningSums {
  float before, after, whole;
};

/// Over aligned groups of `Lanes`. Nothing is subtracted, so a log decay of -inf is like any other.
template <int Lanes>
__device__ __forceinline__ RunningSums running_sums(float own) {
  RunningSums sums = {0, 0, own};
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) {
    const float other = shuffle_xor(sums.whole, bit);
    if (tile_lane() & bit) sums.before += other;
    if (~tile_lane() & bit) sums.after += other;
    sums.whole += other;
  }
  return sums;
}

/// Until all of this thread's groups of copies but the newest `pending` have arrived.
__device__ __forceinline__ void wait_for_all_but(int pending) {
  if (pending >= 2) return gpu::wait_for_copies<2>();
  pending == 1 ? gpu::wait_for_copies<1>() : gpu::wait_for_copies<0>();
}

/// In bytes, from one token to the next.
__device__ __forceinline__ int pitch_of(const Strided<4>& tensor, int element_bytes = 2) {
  return static_cast<int>(tensor.strides[1]) * element_bytes;
}

/// Two 16-bit floats of either type in each word.
template <int Count>
__device__ __forceinline__ void unpack_pairs(bool is_bfloat16, const uint32_t (&words)[Count],
                                             float* values) {
  if (is_bfloat16) {
#pragma unroll
    for (int i = 0; i < Count; ++i) unpack_pair<BFloat16>(words[i], values + 2 * i);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) unpack_pair<Float16>(words[i], values + 2 * i);
  }
}

template <int Count>
__device__ __forceinline__ void pack_pairs(bool is_bfloat16, const float* values,
                                           uint32_t (&words)[Count]) {
  if (is_bfloat16) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      words[i] = pack_pair<BFloat16>(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = pack_pair<Float16>(values[2 * i], values[2 * i + 1]);
  }
}

/// Calls `body(stretch, its number, head)` for this block's share of the stretches, with `heads`
/// heads each.
template <class Body>
__device__ __forceinline__ void for_each_stretch(const Job& job, int heads, const Body& body) {
  const uint32_t items = job.schedule.count(Schedule::kStretches) * heads;
#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    uint32_t number = item;
    const int head = split_off(number, heads);
    body(job.schedule.stretch(job, number), number, head);
  }
}

inline bool runs_hopper_code([[maybe_unused]] const Context& context) {
#if POLYKERN_CUDA
  return hopper::runs_on(context.device.device_id);
#else
  return false;
#endif
}

// The stages, in the order in which they run.

void records_by_channel(const Context& context, const Job& job);
void records_by_head(const Context& context, const Job& job);
/// In scan.cuh. With `Raw`, q and k are the operands as they are.
template <int Keys, bool Raw>
void start_scan(const Context& context, const Job& job);
template <int Keys>
void start_gradients_by_channel(const Context& context, const Job& job);
template <int Keys>
void start_gradients_by_head(const Context& context, const Job& job);

}  // namespace polykern::kda::tensor_cores
