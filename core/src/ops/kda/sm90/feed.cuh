// The producers of scan.cu. They copy each turn's tokens and record into a ring of stages. With a
// gate for each channel they then build Q, K and W in place, each warp for 16 channels.
#pragma once

#include "ops/kda/gpu/tensor_cores/head_gate.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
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
  static constexpr int kProducerThreads = (Raw ? 1 : 2) * hopper::kWarpgroupThreads;

  /// The operands' first rows. One wgmma reads neighbours: K and Q for outputs, and otherwise both
  /// parts of K or of W.
  static constexpr int kLow = (Outputs ? 2 : 1) * kTurn;
  static constexpr int kKey = 0, kQuery = (Raw || Outputs ? 1 : 4) * kTurn;
  static constexpr int kWrite = Raw ? kKey : (Outputs ? 4 : 2) * kTurn, kWriteLow = kWrite + kTurn;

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
  uint64_t copied[kStages];  // mbarriers, for the producers that build.
  hopper::Pipeline<kStages> pipeline;
  uint32_t drawn;

  /// What lies at `first` in the first stage.
  template <class T>
  __device__ __forceinline__ static T* in_stage(int stage, T* first) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + stage * sizeof(Stage));
  }
};

#if POLYKERN_HOPPER
/// `Wide` gates are float32.
template <bool Raw, bool Outputs, KdaGate Gate = kKdaGateLog, bool Wide = false>
class Feed {
  using Memory = ScanMemory<Raw, Outputs>;
  using Stage = typename Memory::Stage;
  static constexpr int kThreads = Memory::kProducerThreads, kWarps = kThreads / kTileLanes;
  static constexpr int kAhead = Memory::kStages - 1, kRun = TurnOrder::kRun;
  using Pieces = RowPieces<TurnOrder, kThreads>;

  /// Where this thread's next copies of one tensor come from.
  struct Source {
    const char* next;
    int pitch;
  };

 public:
  __device__ __forceinline__ Feed(const Job& job, const Route& route, Memory& memory)
      : job_(job),
        route_(route),
        memory_(memory),
        course_(job.spans.steps_of(route.leg), ahead()),
        warp_(uniform_team() % kWarps),
        q_(source(job.q, route.head / job.group)),
        k_(source(job.k, route.head / job.group)),
        g_(source(job.g, route.head, Wide ? 4 : 2)),
        values_(source(ahead() ? job.v : job.grads.out, route.head)) {
    values_.next += route.first_slab * kSlab * sizeof(BFloat16);
    const int64_t token = job.token_at(route.leg.row, course_.step_at(0));
    const int which = warp_ % 4 >= kReadFactor && !ahead() ? warp_ % 4 + 2 : warp_ % 4;
    column_ = job.column(route.head, warp_, token + TurnOrder::token(tile_lane()));
    factor_ = job.factor(route.head, which, token + tile_lane());

    Stage& first = memory.stages[0];
    operand_piece_ = hopper::hold(first.operands.at(Pieces::row(), 8 * Pieces::piece()));
    value_piece_ = hopper::hold(first.values.at(Pieces::row(), 8 * Pieces::piece()));
    record_piece_ = hopper::hold(first.record.at(tile_lane(), 8 * warp_));
    own_row_ = hopper::hold(first.operands.at(tile_lane(), warp_ * kTile));
  }

  /// `fill` counts the block's turns.
  __device__ __forceinline__ void run(uint32_t& fill) {
    if constexpr (!Raw)
      gates_ = {job_, GateParameters<2>(job_, route_.head, warp_ * kTile + tile_row(0), 8)};
    const int short_turn = course_.last_tokens == kTurn ? -1 : course_.chunk_at(course_.chunks - 1);
#pragma unroll 1
    for (int turn = -kAhead; turn < course_.chunks; ++turn) {
      if (turn >= 0) {
        const uint32_t own = fill + turn, stage = own % Memory::kStages;
        if constexpr (Raw) {
          wait_for_copies<kAhead - 1>();
        } else {
          hopper::mbarrier_wait(memory_.copied[stage], own / Memory::kStages % 2);
          turn == short_turn ? build<false>(turn, stage) : build<true>(turn, stage);
        }
        hopper::fence_async_proxy();
        hopper::arrive(memory_.pipeline.full_barrier(own));
      }
      if (const int next = turn + kAhead; next < course_.chunks) {
        const int stage = (fill + next) % Memory::kStages;
        memory_.pipeline.producer_acquire(fill + next);
        next == short_turn ? fetch<false>(stage) : fetch<true>(stage);
        if constexpr (!Raw) hopper::arrive_after_copies(memory_.copied[stage]);
      }
      if constexpr (Raw) group_copies();
    }
    fill += course_.chunks;
  }

 private:
  __device__ __forceinline__ bool ahead() const { return Outputs || route_.way == kForward; }
  __device__ __forceinline__ bool reads_query() const { return Outputs || !ahead(); }
  __device__ __forceinline__ Source source(const Strided<4>& tensor, int head,
                                           int bytes = 2) const {
    return {Pieces::in(tensor, route_.leg.row, course_.step_at(0), head, bytes),
            pitch_of(tensor, bytes)};
  }

  /// Of the operands, in the first or the second 8 of this warp's channels.
  __device__ __forceinline__ BFloat16* own_row(int stage, int c) const {
    return beside(Memory::in_stage(stage, own_row_), c);
  }

  /// The turns come in order. Only a sequence's last may not be `Whole`.
  template <bool Whole>
  __device__ __forceinline__ void fetch(int stage) {
    Stage& to = memory_.stages[stage];
    const int move = ahead() ? kTurn : -kTurn, tokens = Whole ? INT32_MAX : course_.last_tokens;
    const auto copy = [&](void* own, Source& from, int present) {
      Pieces::fetch(own, from.next, from.pitch, present);
      from.next = moved(from.next, move, from.pitch);
    };
    BFloat16* const operands = Memory::in_stage(stage, operand_piece_);
    copy(operands + Memory::kKey * kSlab, k_, tokens);
    if (reads_query()) copy(operands + Memory::kQuery * kSlab, q_, tokens);
    if constexpr (Wide) {
      // A warp's gates lie where it will write the two parts of W.
      const int piece = Pieces::piece(), top = Memory::kWrite + piece / 2 % 2 * kTurn;
      BFloat16* const gates =
          to.operands.at(top + Pieces::row(), piece / 4 * kTile + piece % 2 * 8);
      Pieces::fetch(gates + to.operands.kPanelBytes / 2, g_.next + 256, g_.pitch, tokens);
      copy(gates, g_, tokens);
    } else if constexpr (!Raw) {
      copy(operands + Memory::kWrite * kSlab, g_, tokens);
    }
    if (job_.slabs == kMostSlabs || Pieces::piece() < 8) {
      copy(Memory::in_stage(stage, value_piece_), values_,
           Outputs || route_.first_slab < kMostSlabs ? tokens : 0);
    }
#pragma unroll
    for (int first = 0; first < kColumnPieces; first += kWarps) {
      BFloat16* const own = Memory::in_stage(stage, record_piece_) + first / 8 * kTurn * kSlab;
      start_copy(beside(own, first % 8), column_ + first * job_.tokens(),
                 TurnOrder::token(tile_lane()) < tokens);
    }
    if (warp_ <= kWriteFactor)
      start_float_copy(&to.factors[warp_][tile_lane()], factor_, tile_lane() < tokens);
    if (Raw && threadIdx.x % kThreads == 0)
      start_float_copy(to.decays, factor_ + kDecayFactor * job_.tokens(), true);
    column_ += move, factor_ += move;
  }

  __device__ __forceinline__ void read_gates(int stage, float (&to)[2][kRun]) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if constexpr (Wide) {
        BFloat16* const first = memory_.stages[stage].operands.at(
            Memory::kWrite + TurnOrder::own_row(0), warp_ * kTile + 2 * tile_row(0));
        for_each_float<kRun>(reinterpret_cast<float*>(first + c * kTurn * kSlab),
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
      if (!Whole && TurnOrder::first_token() + t >= course_.last_tokens) gates[t] = 0;
    }
    const float sum = ((gates[0] + gates[1]) + (gates[2] + gates[3])) +
                      ((gates[4] + gates[5]) + (gates[6] + gates[7]));
    const RunningLogs runs = sum_logs<kTurn / kRun>(sum);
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
    const auto store = [&](int c, const Accumulator& decays, int high, int low) {
      Accumulator product;
#pragma unroll
      for (int t = 0; t < kRun; ++t) product.x[t] = tokens.x[t] * decays.x[t];
      store_split_run(own_row(stage, c) + high * kSlab, own_row(stage, c) + low * kSlab, product);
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
      store(c, to_end, Memory::kWrite, Memory::kWriteLow);
      store(c, since_start[c], Memory::kKey, Memory::kKey + Memory::kLow);
    }
    Stage& own = memory_.stages[stage];
    const uint32_t number = (course_.begin - route_.leg.steps.begin) / kTurn;
    const int c = tile_lane() % 2;
    const float decay = Math::lasting_decay(
        (c ? wholes[1] : wholes[0]) * std::numbers::ln2_v<float>, number + course_.chunk_at(turn));
    if (tile_lane() % 4 < 2) own.decays[decay_place(warp_ * kTile + 8 * c + tile_row(0))] = decay;
    if (!reads_query()) return;

    float factors[kRun];
#pragma unroll
    for (int t = 0; t < kRun && !Outputs; t += 4)
      load_pairs<4>(own.factors[kQueryFactor] + TurnOrder::first_token() + t, factors + t);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      tokens = raw[c].as_accumulator();
#pragma unroll
      for (int t = 0; t < kRun && !Outputs; ++t) tokens.x[t] *= factors[t];
      store(c, since_start[c], Memory::kQuery, Memory::kQuery + Memory::kLow);
    }
  }

  const Job& job_;
  const Route& route_;
  Memory& memory_;
  const Course<kTurn> course_;
  const int warp_;
  Source q_, k_, g_, values_;
  const uint4* column_;
  const float* factor_;
  // In the first stage.
  BFloat16 *operand_piece_, *value_piece_, *record_piece_, *own_row_;
  Gates<2> gates_;
};
#endif

}  // namespace polykern::kda::sm90
