// Turns a stage's raw q, k and gates into split Q, K and W, in place. Each warp takes 16
// channels, and each lane a run of 8 tokens in two of them.
#pragma once

#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
#include "ops/kda/sm90/scan_memory.cuh"

namespace polykern::kda::sm90 {

template <int Size>
constexpr int kBuilderThreads = Size / kTile * kTileLanes;

#if POLYKERN_HOPPER
/// `Wide` gates are float32.
template <int Size, bool Outputs, KdaGate Gate, bool Wide>
class Builder {
  using Memory = ScanMemory<Size, false, Outputs>;
  using Stage = typename Memory::Stage;
  static constexpr int kRun = TurnOrder::kRun;

 public:
  __device__ __forceinline__ Builder(const Job& job, const Route& route,
                                     const Turns<Outputs>& turns, Memory& memory)
      : job_(job),
        turns_(turns),
        memory_(memory),
        warp_(uniform_team() % (Size / kTile)),
        first_number_((turns.begin - route.leg.steps.begin) / kTurn),
        own_row_(hopper::hold(memory.stages[0].operands.at(tile_lane(), warp_ * kTile))),
        gates_(job, GateParameters<2>(job, route.head, warp_ * kTile + tile_row(0), 8)) {}

  /// `fill` counts the block's turns.
  __device__ __forceinline__ void take(int turn, uint32_t fill) const {
    const int stage = fill % Memory::kStages;
    hopper::mbarrier_wait(memory_.copied[stage], fill / Memory::kStages % 2);
    turn == turns_.short_turn ? build<false>(turn, stage) : build<true>(turn, stage);
    hopper::fence_async_proxy();
    hopper::arrive(memory_.pipeline.full_barrier(fill));
  }

 private:
  /// Of the operands, in the first or the second 8 of this warp's channels.
  __device__ __forceinline__ BFloat16* own_row(int stage, int c) const {
    return beside(Memory::in_stage(stage, own_row_), c);
  }

  __device__ __forceinline__ void read_gates(int stage, float (&to)[2][kRun]) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if constexpr (Wide) {
        BFloat16* const first = memory_.stages[stage].operands.at(
            Memory::kWrite + TurnOrder::own_row(0), warp_ * kTile + 2 * tile_row(0));
        for_each_float<kRun>(reinterpret_cast<float*>(first + c * Memory::kLow * kSlab),
                             [&](int t, float gate) { to[c][t] = gate; });
      } else {
        load_run(own_row(stage, c) + Memory::kWrite * kSlab, to[c]);
      }
    }
    if constexpr (Wide) sync_wave();
  }

  /// One channel's decays in this lane's run, from the turn's start and to its end. Returns the
  /// base-2 logarithm of the turn's.
  template <bool Whole>
  __device__ __forceinline__ float find_decays(float (&gates)[kRun], int c,
                                               Accumulator& since_start,
                                               Accumulator& to_end) const {
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      gates[t] = gates_.template log2_decay<Gate>(job_, gates[t], c);
      if (!Whole && TurnOrder::first_token() + t >= turns_.last_tokens) gates[t] = 0;
    }
    const float sum = ((gates[0] + gates[1]) + (gates[2] + gates[3])) +
                      ((gates[4] + gates[5]) + (gates[6] + gates[7]));
    const RunningSums runs = running_sums<kTurn / kRun>(sum);
    float before = fast_exp2(runs.before), after = fast_exp2(runs.after);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      since_start.x[t] = before *= fast_exp2(gates[t]);
      to_end.x[kRun - 1 - t] = after, after *= fast_exp2(gates[kRun - 1 - t]);
    }
    return runs.whole;
  }

  /// It has no branch before Q, so that one channel's gates overlap the other's products. In
  /// reverse Q takes its factor, so that dO can meet it unsplit.
  template <bool Whole>
  __device__ __forceinline__ void build(int turn, int stage) const {
    float gates[2][kRun], wholes[2];
    Accumulator since_start[2], to_end, tokens;
    const auto store = [&](int c, const Accumulator& decays, int top) {
      Accumulator product;
#pragma unroll
      for (int t = 0; t < kRun; ++t) product.x[t] = tokens.x[t] * decays.x[t];
      BFloat16* const high = own_row(stage, c) + top * kSlab;
      store_split_run(high, high + Memory::kLow * kSlab, product);
    };
    // Loads can't pass stores, so each comes before those that would hold it up.
    Part raw[2];
    read_gates(stage, gates);
#pragma unroll
    for (int c = 0; c < 2; ++c) raw[c] = load_run(own_row(stage, c) + Memory::kKey * kSlab);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      tokens = raw[c].as_accumulator();
      raw[c] = load_run(own_row(stage, c) + Memory::kQuery * kSlab);
      wholes[c] = find_decays<Whole>(gates[c], c, since_start[c], to_end);
      store(c, to_end, Memory::kWrite);
      store(c, since_start[c], Memory::kKey);
    }
    Stage& own = memory_.stages[stage];
    const int c = tile_lane() % 2;
    const float decay =
        Math::lasting_decay((c ? wholes[1] : wholes[0]) * std::numbers::ln2_v<float>,
                            first_number_ + turns_.chunk_at(turn));
    if (tile_lane() % 4 < 2) own.decays[decay_place(warp_ * kTile + 8 * c + tile_row(0))] = decay;
    if (!turns_.reads_query()) return;

    float factors[kRun];
#pragma unroll
    for (int t = 0; t < kRun && !Outputs; t += 4)
      load_pairs<4>(own.factors[kQueryFactor] + TurnOrder::first_token() + t, factors + t);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      tokens = raw[c].as_accumulator();
#pragma unroll
      for (int t = 0; t < kRun && !Outputs; ++t) tokens.x[t] *= factors[t];
      store(c, since_start[c], Memory::kQuery);
    }
  }

  const Job& job_;
  const Turns<Outputs>& turns_;
  Memory& memory_;
  const int warp_;
  const uint32_t first_number_;
  BFloat16* const own_row_;  // In the first stage.
  const Gates<2> gates_;
};
#endif

}  // namespace polykern::kda::sm90
