// The ring of stages that a scan's turns pass through.
#pragma once

#include "ops/kda/gpu/tensor_cores/routes.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

using TurnOrder = Interleaved<kTurn>;

/// With `Raw`, q and k are the operands as they are, and K serves as W. `Outputs` is for the
/// forward pass's own scan.
template <int Size, bool Raw, bool Outputs>
struct ScanMemory {
  static constexpr int kStages = Raw || Size == kSlab ? 4 : 3;

  /// The operands' first rows, and how far on a low part's is. One wgmma reads both K and Q.
  static constexpr int kKey = 0, kQuery = kTurn, kWrite = Raw ? kKey : 2 * kTurn, kLow = 3 * kTurn;

  struct Stage {
    Matrix<(Raw ? 2 : 6) * kTurn, Size> operands;
    Matrix<kTurn, Size> values;               // v or dO.
    Matrix<kTurn, 8 * kColumnPieces> record;  // A row of each token's columns.
    float factors[kWriteFactor + 1][kTurn], decays[Size];
  };

  Stage stages[kStages];
  /// Each consumer warp's results pass through here, which turns them into rows of tokens.
  union alignas(128) {
    Padded<BFloat16, kTurn, kTile> out;
    Residual residuals[kTurn];
  } results[Size / kTile];
  uint64_t copied[kStages];  // mbarriers, that tell the builders.
  hopper::Pipeline<kStages> pipeline;
  uint32_t drawn;

  /// What lies at `first` in the first stage.
  template <class T>
  __device__ __forceinline__ static T* in_stage(int stage, T* first) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + stage * sizeof(Stage));
  }
};

/// A block's turns on one route.
template <bool Outputs>
struct Turns : Course<kTurn> {
  int short_turn;  // The one that lacks tokens, or -1.

  __device__ __forceinline__ Turns(const Job& job, const Route& route)
      : Course(job.spans.steps_of(route.leg), Outputs || route.way == kForward),
        short_turn(last_tokens == kTurn ? -1 : chunk_at(chunks - 1)) {}

  __device__ __forceinline__ bool reads_query() const { return Outputs || !ahead; }
};

/// Until the records of `least` turns from `first` on are made. Each lane of a warp looks at one
/// turn, and it returns how many have theirs.
__device__ __forceinline__ int wait_for_records(const Job& job, const Route& route,
                                                const Course<kTurn>& course, int first, int least) {
  const int chunk = (course.begin - route.leg.steps.begin) / kTurn +
                    course.chunk_at(lesser(first + tile_lane(), course.chunks - 1));
  const int head = (route.head - job.first_head) / (job.gate_per_head ? job.group : 1);
  int count;
  do {
    const uint32_t missing = team_ballot(!job.order.is_made(job, route.leg.sequence, head, chunk));
    count = missing ? lowest_lane(missing) : kTileLanes;
  } while (count < least);
  sync_wave();
  return count;
}

}  // namespace polykern::kda::sm90
