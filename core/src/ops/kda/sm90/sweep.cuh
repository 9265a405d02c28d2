// The consumers of scan.cuh. They carry the state through the turns of a span, or its gradient back
// through them, by the formulas of job.cuh. Each warp keeps 16 value columns, transposed, in
// float32 registers.
#pragma once

#include "gpu/tile/panel_products.cuh"
#include "ops/kda/gpu/tensor_cores/span_ends.cuh"
#include "ops/kda/sm90/scan_memory.cuh"

namespace polykern::kda::sm90 {

#if POLYKERN_HOPPER
/// Both directions run the same instructions, since neighbouring SMs share an instruction cache.
template <int Size, bool Raw, bool Outputs>
class Sweep {
  using Memory = ScanMemory<Size, Raw, Outputs>;
  using Stage = typename Memory::Stage;
  using Products = PanelProducts;
  static constexpr int kTiles = Size / kTile;
  static constexpr int kRun = TurnOrder::kRun, kRowBytes = hopper::kPanelRowBytes;
  /// With K or W, and then with Q.
  static constexpr int kReadTiles = (Outputs ? 2 : 1) * kTurnTiles;
  using Reads = Accumulator[kReadTiles];
  using Run = float[kRun];

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Route& route, Memory& memory)
      : job_(job),
        route_(route),
        memory_(memory),
        course_(job.spans.steps_of(route.leg), ahead()),
        warp_(uniform_team()),
        column_(route.first_slab * kSlab + warp_ * kTile),
        own_values_(hopper::hold(memory.stages[0].values.at(tile_lane() % 8 + tile_lane() / 16 * 8,
                                                            warp_ * kTile + (tile_lane() & 8)))),
        own_factors_(hopper::hold(memory.stages[0].factors[0] + TurnOrder::first_token())),
        own_decays_(hopper::hold(memory.stages[0].decays + decay_place(tile_column(0)))) {}

  /// `fill` counts the block's turns.
  __device__ __forceinline__ void run(uint32_t& fill) {
    const SpanEnds<Size, Outputs, 8> ends{job_, route_, column_ + tile_row(0)};
    ends.start(state_);
    // Without this wait, ptxas adds two to every turn.
    Products::pin(state_), Products::wait();
    aim();
    // The first warp keeps a stage from the producers until its next turn has a record.
    const bool watches = job_.order.rounds_done && warp_ == 0;
#pragma unroll 1
    for (int turn = 0; turn < course_.chunks;) {
      int end = course_.chunks;
      if (watches)
        end =
            lesser(end, turn + wait_for_records(job_, route_, course_, turn + Memory::kStages, 1));
#pragma unroll 1
      for (; turn < end; ++turn, ++fill) {
        memory_.pipeline.consumer_wait(fill);
        stage_ = fill % Memory::kStages;
        advance(memory_.stages[stage_], turn);
        memory_.pipeline.consumer_release_alone(fill);
      }
    }
    ends.stop(state_);
    if constexpr (!Outputs) hopper::wait_for_bulk_reads();
  }

 private:
  __device__ __forceinline__ Direction way() const { return Outputs ? kForward : route_.way; }
  __device__ __forceinline__ bool ahead() const { return way() == kForward; }
  __device__ __forceinline__ bool keeps() const { return !Outputs && !job_.summarising; }
  /// Of the first of the two rows of results that this lane writes half of.
  __device__ __forceinline__ static int written_token() {
    return TurnOrder::token(tile_lane() / 2);
  }

  /// Finds where the first results go, and the first turn that starts between two stretches.
  __device__ __forceinline__ void aim() {
    const Leg& leg = route_.leg;
    const int lane = tile_lane();
    if constexpr (Outputs) {
      out_ = job_.out.at<BFloat16>(leg.row, course_.step_at(0) + written_token(), route_.head,
                                   column_ + lane % 2 * 8);
      staged_row_ = hopper::hold(memory_.results[warp_].out.at(lane % 16, lane / 16 * 8));
      return;
    }
    const int token = TurnOrder::token(lane % 16);
    staged_row_ =
        hopper::hold(memory_.results[warp_].residuals[token].pieces + (lane / 16 ^ token / 8));
    part_ =
        job_.part(route_.head, way(), column_ / kTile, job_.token_at(leg.row, course_.step_at(0)));
    const Boundary first(job_, route_, course_);
    checkpoint_turn_ = keeps() ? first.turn : -1;
    checkpoint_ = first.checkpoint + column_ / kTile * kTiles;
  }

  /// The middle blocks change places, so that the last stage need only transpose each block.
  __device__ __forceinline__ void keep_tile(int tile) const {
    float pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = state_[tile].x[element(i % 4, i / 4)];
    checkpoint_[tile].store(KeptTile::of(pairs));
  }

  __device__ __forceinline__ void load_factors(Factor which, Run& to) const {
#pragma unroll
    for (int t = 0; t < kRun; t += 4)
      load_pairs<4>(Memory::in_stage(stage_, own_factors_) + which * kTurn + t, to + t);
  }

  /// Each token's column of one of the turn's two tiles, times its factor.
  __device__ __forceinline__ static Accumulator scaled(const Accumulator& tile, int which,
                                                       const Run& factors) {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      result.x[element(i / 2, i % 2)] = tile.x[element(i / 2, i % 2)] * factors[4 * which + i / 2];
    return result;
  }

  /// Starts reads = the state times the transposed operands, two tiles of keys at a time, and
  /// decays each pair while its products run.
  __device__ __forceinline__ void start_reads(Reads& reads, Stage& stage, bool keep) {
    const auto operands = stage.operands.k_major(ahead() ? Memory::kKey : Memory::kWrite);
    const float decay = Raw ? stage.decays[0] : 0;
#pragma unroll
    for (int first = 0; first < kTiles; first += 2) {
      // This frees the registers of the pair before the last.
      if (first >= 4) Products::wait<1>();
      float each[2][4] = {{decay, decay, decay, decay}, {decay, decay, decay, decay}};
#pragma unroll
      for (int i = 0; i < 2 && !Raw; ++i)
        load_pairs<4>(Memory::in_stage(stage_, own_decays_) + (first + i) * kTile, each[i]);
      SplitTile own[2] = {SplitTile::of(state_[first]), SplitTile::of(state_[first + 1])};
      Products::pin(own[0]), Products::pin(own[1]);
      Products::begin();
#pragma unroll
      for (int tile = first; tile < first + 2; ++tile) {
        const auto add = [&](const Part& left, int row, bool adds = true) {
          const int offset = row * kRowBytes + stage.operands.k_major_offset(tile);
          hopper::wgmma<BFloat16, kReadTiles>(reads, left.words, operands + offset, adds);
        };
        add(own[tile % 2].high, 0, tile > 0), add(own[tile % 2].low, 0);
        if constexpr (!Raw) add(own[tile % 2].high, Memory::kLow);
      }
      Products::group();
      if (keep) keep_tile(first), keep_tile(first + 1);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        state_[first + i / 8].x[i % 8] *= each[i / 8][i / 4 % 2 * 2 + i % 2];
    }
  }

  /// Starts to turn Y into E or U, and to complete the outputs.
  __device__ __forceinline__ void start_solve(Reads& reads, SplitTile (&weighted)[kTurnTiles],
                                              Part (&values)[kTurnTiles], Stage& stage) {
    Products::pin(reads), Products::pin(values);
    Products::pin(weighted[0]), Products::pin(weighted[1]);
    if (ahead()) {
      Products::begin();
#pragma unroll
      for (int n = 0; n < 3 * kTurnTiles; ++n) {
        const SplitTile& left = weighted[n / 3];
        hopper::wgmma<BFloat16, kReadTiles>(
            reads, (n % 3 == 1 ? left.low : left.high).words,
            stage.record.mn_major(n % 3 / 2) + stage.record.mn_major_offset(n / 3));
      }
      Products::group();
    } else {
      const auto add = [&](const Part& left, int step) {
        hopper::wgmma<BFloat16, kTurnTiles>(
            reads, left.words, stage.record.k_major() + stage.record.k_major_offset(step));
      };
      Products::begin();
#pragma unroll
      for (int tile = 0; tile < kTurnTiles; ++tile) {
        add(weighted[tile].high, tile), add(weighted[tile].low, tile);
        add(weighted[tile].high, kSlabTiles + tile);
        add(values[tile], kTurnTiles + tile), add(values[tile], kSlabTiles + kTurnTiles + tile);
      }
      Products::group();
    }
  }

  /// Starts the state += one tile of tokens times their rows of an operand.
  __device__ __forceinline__ void add_to_state(const Part& left, Stage& stage, int row, int tile) {
    hopper::wgmma<BFloat16, kTiles>(state_, left.words,
                                    stage.operands.mn_major() + (row + tile * kTile) * kRowBytes);
  }

  __device__ __forceinline__ void advance(Stage& stage, int turn) {
    Reads reads;
    const bool keep = !Outputs && turn == checkpoint_turn_;
    start_reads(reads, stage, keep);
    Products::pin(state_);
    Part values[kTurnTiles];
    Run reading, betas, factors;
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile)
      load_matrix<true>(values[tile].words, [&](int) {
        return Memory::in_stage(stage_, own_values_) + tile * kTile * kSlab;
      });
    load_factors(kReadFactor, reading), load_factors(kBetaFactor, betas);
    if constexpr (Outputs) load_factors(kQueryFactor, factors);
    Products::wait();
    Products::pin(reads);

    SplitTile operand[kTurnTiles];
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile) {
      reads[tile] = scaled(reads[tile], tile, reading);
      reads[tile] += (ahead() ? values[tile] : Part{}).as_accumulator();
      operand[tile] = SplitTile::of(scaled(reads[tile], tile, betas));
      if constexpr (Outputs)
        reads[kTurnTiles + tile] = scaled(reads[kTurnTiles + tile], tile, factors);
    }
    load_factors(kWriteFactor, factors);
    start_solve(reads, operand, values, stage);
    Products::wait();
    Products::pin(reads);

    const int high = ahead() ? Memory::kWrite : Memory::kKey;
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile) {
      operand[tile] = SplitTile::of(scaled(reads[tile], tile, factors));
      Products::pin(operand[tile]);
      Products::begin();
      add_to_state(operand[tile].high, stage, high, tile);
      add_to_state(operand[tile].low, stage, high, tile);
      if constexpr (!Raw) add_to_state(operand[tile].high, stage, high + Memory::kLow, tile);
    }
    Products::group();
    if (!ahead()) start_query_update(values, stage);
    if constexpr (Outputs) write_out(reads + kTurnTiles, course_.tokens_at(turn));
    if (keeps()) keep_residuals(reads, course_.tokens_at(turn));
    if (keep) {
      checkpoint_turn_ += kStretch / kTurn;
      checkpoint_ += ahead() ? job_.checkpoint_pitch() : -job_.checkpoint_pitch();
    }
    Products::wait();
    Products::pin(state_);
  }

  __device__ __forceinline__ void start_query_update(Part (&values)[kTurnTiles], Stage& stage) {
    Run factors;
    if constexpr (Raw) load_factors(kQueryFactor, factors);
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile) {
      SplitTile left = {values[tile], values[tile]};
      if constexpr (Raw) {
        left = SplitTile::of(scaled(values[tile].as_accumulator(), tile, factors));
        Products::pin(left);
      }
      Products::begin();
      add_to_state(left.high, stage, Memory::kQuery, tile);
      add_to_state(left.low, stage, Memory::kQuery + (Raw ? 0 : Memory::kLow), tile);
    }
    Products::group();
  }

  __device__ __forceinline__ static void stage_tile(void* own_row, const Part& part) {
    hopper::store_transposed_matrix(own_row, flipped(part).words);
  }

  __device__ __forceinline__ void write_out(const Accumulator* tiles, int tokens) {
    auto& staged = memory_.results[warp_].out;
    sync_wave();
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile)
      stage_tile(static_cast<char*>(staged_row_) + tile * kTile * sizeof staged.rows[0],
                 Part::of(tiles[tile]));
    sync_wave();
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile) {
      const int later = TurnOrder::token(tile * kTile);
      const auto piece =
          Pack<BFloat16, 8>::load(staged.at(tile * kTile + tile_lane() / 2, tile_lane() % 2 * 8));
      if (written_token() + later < tokens) piece.store(moved(out_, later, pitch_of(job_.out)));
    }
    out_ = moved(out_, kTurn, pitch_of(job_.out));
  }

  /// They leave in one bulk copy.
  __device__ __forceinline__ void keep_residuals(const Accumulator* tiles, int tokens) {
    hopper::wait_for_bulk_reads();
    sync_wave();
#pragma unroll
    for (int tile = 0; tile < kTurnTiles; ++tile) {
      const SplitTile parts = SplitTile::of(tiles[tile]);
      Residual* const own = static_cast<Residual*>(staged_row_) + TurnOrder::token(tile * kTile);
      stage_tile(own, parts.high), stage_tile(beside(own, 2), parts.low);
    }
    hopper::fence_async_proxy();
    sync_wave();
    if (tile_lane() == 0) {
      hopper::start_bulk_store(reinterpret_cast<float*>(part_), memory_.results[warp_].residuals,
                               tokens * sizeof(Residual));
    }
    part_ += ahead() ? kTurn : -kTurn;
  }

  const Job& job_;
  const Route& route_;
  Memory& memory_;
  const Course<kTurn> course_;
  const int warp_, column_;
  // In the first stage.
  BFloat16* const own_values_;
  float *const own_factors_, *const own_decays_;
  int stage_;
  // Where this lane's next results go.
  void* staged_row_;
  BFloat16* out_;
  Residual* part_;
  Checkpoint* checkpoint_;
  int checkpoint_turn_;
  Accumulator state_[kTiles];
};
#endif

}  // namespace polykern::kda::sm90
