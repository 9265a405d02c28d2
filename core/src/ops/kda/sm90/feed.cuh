// The producers of scan.cu. They copy each turn's tokens and record into a ring of stages. With a
// gate for each channel they then build Q, K and W in place, each warp for 16 channels.
#pragma once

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
  /// Each consumer warp's results pass through here, to leave 16 bytes at a time.
  Padded<BFloat16, kTurn, 3 * kTile> results[kMostSlabs * kSlabTiles];
  hopper::Pipeline<kStages> pipeline;
  uint32_t drawn;

  /// What lies at `first` in the first stage.
  template <class T>
  __device__ __forceinline__ static T* in_stage(int stage, T* first) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + stage * sizeof(Stage));
  }
};

#if POLYKERN_HOPPER
template <bool Raw, bool Outputs>
class Feed {
  using Memory = ScanMemory<Raw, Outputs>;
  using Stage = typename Memory::Stage;
  static constexpr int kThreads = Memory::kProducerThreads, kWarps = kThreads / kTileLanes;
  static constexpr int kAhead = Memory::kStages - 1, kRun = TurnOrder::kRun;
  using Pieces = RowPieces<TurnOrder, kThreads>;

 public:
  __device__ __forceinline__ Feed(const Job& job, const Route& route, Memory& memory)
      : job_(job),
        route_(route),
        memory_(memory),
        course_(job.spans.steps_of(route.leg), ahead()),
        warp_(uniform_team() % kWarps),
        q_(source(job.q, route.head / job.group)),
        k_(source(job.k, route.head / job.group)),
        g_(source(job.g, route.head, gate_bytes())),
        values_(source(values(), route.head) + route.first_slab * kSlab * sizeof(BFloat16)) {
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
#pragma unroll 1
    for (int turn = -kAhead; turn < course_.chunks; ++turn) {
      if (turn >= 0) {
        wait_for_copies<kAhead - 1>();
        if constexpr (!Raw) {
          hopper::named_barrier_sync(1, kThreads);
          build(turn, (fill + turn) % Memory::kStages);
        }
        hopper::fence_async_proxy();
        hopper::arrive(memory_.pipeline.full_barrier(fill + turn));
      }
      if (const int next = turn + kAhead; next < course_.chunks) {
        memory_.pipeline.producer_acquire(fill + next);
        fetch((fill + next) % Memory::kStages, course_.tokens_at(next));
      }
      group_copies();
    }
    fill += course_.chunks;
  }

 private:
  __device__ __forceinline__ bool ahead() const { return Outputs || route_.way == kForward; }
  __device__ __forceinline__ bool reads_query() const { return Outputs || !ahead(); }
  __device__ __forceinline__ int gate_bytes() const { return job_.has_wide_gates() ? 4 : 2; }
  __device__ __forceinline__ const Strided<4>& values() const {
    return ahead() ? job_.v : job_.grads.out;
  }
  __device__ __forceinline__ const char* source(const Strided<4>& tensor, int head,
                                                int bytes = 2) const {
    return Pieces::in(tensor, route_.leg.row, course_.step_at(0), head, bytes);
  }

  /// Of the operands, in the first or the second 8 of this warp's channels.
  __device__ __forceinline__ BFloat16* own_row(int stage, int c) const {
    return beside(Memory::in_stage(stage, own_row_), c);
  }

  /// The turns come in order.
  __device__ __forceinline__ void fetch(int stage, int tokens) {
    Stage& to = memory_.stages[stage];
    const int move = ahead() ? kTurn : -kTurn, row = Pieces::row(), piece = Pieces::piece();
    const auto copy = [&](void* own, const char*& from, int pitch, int present) {
      Pieces::fetch(own, from, pitch, present);
      from = moved(from, move, pitch);
    };
    BFloat16* const operands = Memory::in_stage(stage, operand_piece_);
    copy(operands + Memory::kKey * kSlab, k_, pitch_of(job_.k), tokens);
    if (reads_query()) copy(operands + Memory::kQuery * kSlab, q_, pitch_of(job_.q), tokens);
    if (!Raw && job_.has_wide_gates()) {
      // A warp's gates lie where it will write the two parts of W.
      const int top = Memory::kWrite + piece / 2 % 2 * kTurn + row;
      const int left = piece / 4 * kTile + piece % 2 * 8;
      BFloat16* const gates = to.operands.at(top, left);
      Pieces::fetch(gates + to.operands.kPanelBytes / 2, g_ + 256, pitch_of(job_.g, 4), tokens);
      copy(gates, g_, pitch_of(job_.g, 4), tokens);
    } else if (!Raw) {
      copy(operands + Memory::kWrite * kSlab, g_, pitch_of(job_.g), tokens);
    }
    if (piece < 8 * job_.slabs) {
      copy(Memory::in_stage(stage, value_piece_), values_, pitch_of(values()),
           route_.first_slab < kMostSlabs ? tokens : 0);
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

  __device__ __forceinline__ void read_log2_decays(int stage, int tokens,
                                                   float (&to)[2][kRun]) const {
    if (job_.has_wide_gates()) {
      auto* first = reinterpret_cast<float*>(memory_.stages[stage].operands.at(
          Memory::kWrite + TurnOrder::own_row(0), warp_ * kTile + 2 * tile_row(0)));
#pragma unroll
      for (int c = 0; c < 2; ++c)
        for_each_float<kRun>(first + c * kTurn * kSlab / 2, [&](int t, float x) { to[c][t] = x; });
      sync_wave();
    } else {
#pragma unroll
      for (int c = 0; c < 2; ++c) load_run(own_row(stage, c) + Memory::kWrite * kSlab, to[c]);
    }
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll
      for (int n = 0; n < 2 * kRun; ++n) {
        float& own = to[n / kRun][n % kRun];
        own = gates_.template log2_decay<gate()>(job_, own, n / kRun);
      }
    });
    if (tokens == kTurn) return;
#pragma unroll
    for (int n = 0; n < 2 * kRun; ++n) {
      if (TurnOrder::first_token() + n % kRun >= tokens) to[n / kRun][n % kRun] = 0;
    }
  }

  /// In reverse Q takes its factor, so that dO can meet it unsplit.
  __device__ __forceinline__ void build(int turn, int stage) const {
    Stage& own_stage = memory_.stages[stage];
    float logs[2][kRun], wholes[2];
    read_log2_decays(stage, course_.tokens_at(turn), logs);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float* own = logs[c];
      const float sum =
          ((own[0] + own[1]) + (own[2] + own[3])) + ((own[4] + own[5]) + (own[6] + own[7]));
      const float beside = shuffle_xor(sum, 1), across = shuffle_xor(sum + beside, 2);
      const bool odd = tile_lane() & 1, late = tile_lane() & 2;
      float before = fast_exp2((odd ? beside : 0) + (late ? across : 0));
      float after = fast_exp2((odd ? 0 : beside) + (late ? 0 : across));
      wholes[c] = (sum + beside) + across;

      Accumulator since_start, to_end, tokens;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        since_start.x[t] = before *= fast_exp2(own[t]);
        to_end.x[kRun - 1 - t] = after, after *= fast_exp2(own[kRun - 1 - t]);
      }
      BFloat16* const to = own_row(stage, c);
      const auto store = [&](const Accumulator& decays, int high, int low) {
        Accumulator product;
#pragma unroll
        for (int t = 0; t < kRun; ++t) product.x[t] = tokens.x[t] * decays.x[t];
        store_split_run(to + high * kSlab, to + low * kSlab, product);
      };
      load_run(to + Memory::kKey * kSlab, tokens.x);
      store(to_end, Memory::kWrite, Memory::kWriteLow);
      store(since_start, Memory::kKey, Memory::kKey + Memory::kLow);
      if (!reads_query()) continue;
      load_run(to + Memory::kQuery * kSlab, tokens.x);
      if constexpr (!Outputs) {
        float factors[kRun];
#pragma unroll
        for (int t = 0; t < kRun; ++t) {
          if (t % 4 == 0)
            load_pairs<4>(own_stage.factors[kQueryFactor] + TurnOrder::first_token() + t,
                          factors + t);
          tokens.x[t] *= factors[t];
        }
      }
      store(since_start, Memory::kQuery, Memory::kQuery + Memory::kLow);
    }
    const uint32_t number = (course_.begin - route_.leg.steps.begin) / kTurn;
    const int c = tile_lane() % 2;
    const float decay = Math::lasting_decay(
        (c ? wholes[1] : wholes[0]) * std::numbers::ln2_v<float>, number + course_.chunk_at(turn));
    if (tile_lane() % 4 < 2)
      own_stage.decays[decay_place(warp_ * kTile + 8 * c + tile_row(0))] = decay;
  }

  const Job& job_;
  const Route& route_;
  Memory& memory_;
  const Course<kTurn> course_;
  const int warp_;
  // Where this thread's next copies come from.
  const char *q_, *k_, *g_, *values_;
  const uint4* column_;
  const float* factor_;
  // In the first stage.
  BFloat16 *operand_piece_, *value_piece_, *record_piece_, *own_row_;
  Gates<2> gates_;
};
#endif

}  // namespace polykern::kda::sm90
