// The ring of stages that a scan's turns pass through.
#pragma once

#include "ops/kda/gpu/tensor_cores/routes.cuh"
#include "ops/kda/sm90/token_rows.cuh"

namespace polykern::kda::sm90 {

using TurnOrder = Interleaved<kTurn>;
constexpr int kMostSlabs = kSize / kSlab;

/// With `Raw`, q and k are the operands as they are, and K serves as W. `Outputs` is for the
/// forward pass's own scan.
template <bool Raw, bool Outputs>
struct ScanMemory {
  static constexpr int kStages = Raw ? 4 : 3;

  /// The operands' first rows, and how far on a low part's is. One wgmma reads both K and Q.
  static constexpr int kKey = 0, kQuery = kTurn, kWrite = Raw ? kKey : 2 * kTurn, kLow = 3 * kTurn;

  struct Stage {
    Matrix<(Raw ? 2 : 6) * kTurn> operands;
    Matrix<kTurn> values, record;  // v or dO, and a row of each token's columns.
    float factors[kWriteFactor + 1][kTurn], decays[kSize];
  };

  Stage stages[kStages];
  /// Each consumer warp's results pass through here, which turns them into rows of tokens.
  union alignas(128) {
    Padded<BFloat16, kTurn, kTile> out;
    Residual residuals[kTurn];
  } results[kMostSlabs * kSlabTiles];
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

}  // namespace polykern::kda::sm90
