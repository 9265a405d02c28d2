// Copies each turn's tokens and record into a stage.
#pragma once

#include "ops/kda/sm90/scan_memory.cuh"

namespace polykern::kda::sm90 {

#if POLYKERN_HOPPER
/// `Wide` gates are float32.
template <int Size, bool Raw, bool Outputs, int Threads, bool Wide = false>
class Fetcher {
  using Memory = ScanMemory<Size, Raw, Outputs>;
  using Pieces = RowPieces<TurnOrder, Threads, Size / 8>;
  static constexpr int kWarps = Threads / kTileLanes;

  /// Where this thread's next copies of one tensor come from.
  struct Source {
    const char* next;
    int pitch;
  };

 public:
  __device__ __forceinline__ Fetcher(const Job& job, const Route& route,
                                     const Turns<Outputs>& turns, Memory& memory)
      : job_(job),
        route_(route),
        turns_(turns),
        memory_(memory),
        warp_(uniform_team() % kWarps),
        q_(source(job.q, route.head / job.group)),
        k_(source(job.k, route.head / job.group)),
        g_(source(job.g, route.head, Wide ? 4 : 2)),
        values_(source(turns.ahead ? job.v : job.grads.out, route.head)) {
    values_.next += route.first_slab * kSlab * sizeof(BFloat16);
    const int64_t token = job.token_at(route.leg.row, turns.step_at(0));
    const int which = warp_ % 4 >= kReadFactor && !turns.ahead ? warp_ % 4 + 2 : warp_ % 4;
    column_ = job.column(route.head, warp_, token + TurnOrder::token(tile_lane()));
    factor_ = job.factor(route.head, which, token + tile_lane());

    auto& first = memory.stages[0];
    operand_piece_ = hopper::hold(first.operands.at(Pieces::row(), 8 * Pieces::piece()));
    value_piece_ = hopper::hold(first.values.at(Pieces::row(), 8 * Pieces::piece()));
    record_piece_ = hopper::hold(first.record.at(tile_lane(), 8 * warp_));
  }

  /// The turns come in order. `fill` counts the block's.
  __device__ __forceinline__ void take(int turn, uint32_t fill) {
    const int stage = fill % Memory::kStages;
    memory_.pipeline.producer_acquire(fill);
    turn == turns_.short_turn ? fetch(stage, turns_.last_tokens) : fetch(stage, INT32_MAX);
    if constexpr (!Raw) hopper::arrive_after_copies(memory_.copied[stage]);
  }

  /// Asks the L2 cache for the rows of the next turn, which must be whole.
  __device__ __forceinline__ void prefetch_next() const {
    const auto rows = [](const Source& from, int offset = 0) {
      // Eight threads share each 128 bytes of their rows, so each asks for a different row.
      const int down = Pieces::piece() % 8 * Pieces::kDown;
      if (down < kTurn) prefetch(moved(from.next, TurnOrder::token(down), from.pitch) + offset);
    };
    rows(k_), rows(g_);
    if (Wide) rows(g_, 2 * Size);
    if (turns_.reads_query()) rows(q_);
  }

 private:
  __device__ __forceinline__ Source source(const Strided<4>& tensor, int head,
                                           int bytes = 2) const {
    return {Pieces::in(tensor, route_.leg.row, turns_.step_at(0), head, bytes),
            pitch_of(tensor, bytes)};
  }

  __device__ __forceinline__ void fetch(int stage, int tokens) {
    auto& to = memory_.stages[stage];
    const int move = turns_.ahead ? kTurn : -kTurn;
    const auto copy = [&](void* own, Source& from, int present) {
      Pieces::fetch(own, from.next, from.pitch, present);
      from.next = moved(from.next, move, from.pitch);
    };
    BFloat16* const operands = Memory::in_stage(stage, operand_piece_);
    copy(operands + Memory::kKey * kSlab, k_, tokens);
    if (turns_.reads_query()) copy(operands + Memory::kQuery * kSlab, q_, tokens);
    if constexpr (Wide) {
      // A warp's gates lie where it will write the two parts of W.
      const int piece = Pieces::piece(), top = Memory::kWrite + piece / 2 % 2 * Memory::kLow;
      const int row = top + Pieces::row(), column = piece / 4 * kTile + piece % 2 * 8;
      Pieces::fetch(to.operands.at(row, Size / 2 + column), g_.next + 2 * Size, g_.pitch, tokens);
      copy(to.operands.at(row, column), g_, tokens);
    } else if constexpr (!Raw) {
      copy(operands + Memory::kWrite * kSlab, g_, tokens);
    }
    if (job_.slabs > 1 || Pieces::piece() < 8) {
      copy(Memory::in_stage(stage, value_piece_), values_,
           Outputs || route_.first_slab * kSlab < job_.padded_values ? tokens : 0);
    }
#pragma unroll
    for (int first = 0; first < kColumnPieces; first += kWarps) {
      BFloat16* const own = Memory::in_stage(stage, record_piece_) + first / 8 * kTurn * kSlab;
      start_copy(beside(own, first % 8), column_ + first * job_.tokens(),
                 TurnOrder::token(tile_lane()) < tokens);
    }
    if (warp_ <= kWriteFactor)
      start_float_copy(&to.factors[warp_][tile_lane()], factor_, tile_lane() < tokens);
    if (Raw && threadIdx.x % Threads == 0)
      start_float_copy(to.decays, factor_ + kDecayFactor * job_.tokens(), true);
    column_ += move, factor_ += move;
  }

  const Job& job_;
  const Route& route_;
  const Turns<Outputs>& turns_;
  Memory& memory_;
  const int warp_;
  Source q_, k_, g_, values_;
  const uint4* column_;
  const float* factor_;
  BFloat16 *operand_piece_, *value_piece_, *record_piece_;  // In the first stage.
};
#endif

}  // namespace polykern::kda::sm90
