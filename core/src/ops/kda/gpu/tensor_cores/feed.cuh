// The producers of sweep.cuh. Four teams copy each chunk's record and values to shared memory a few
// chunks ahead. With a gate for each channel they also build the operands Q, K and W there, each
// team for 32 channels, so that those never cross global memory.
#pragma once

#include "gpu/arch/handover.cuh"
#include "gpu/tile/panel_products.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"

namespace polykern::kda::tensor_cores {

/// The panels of a slab of keys. Raw operands have only the first two, and K serves as W.
enum Panel { kQuery, kKey, kQueryLow, kKeyLow, kWrite, kWriteLow, kPanels };

/// What a block scans: some slabs of value columns, over one span of one head.
struct Route {
  Leg leg;
  int head, first_slab;
};

/// The built stages, then a ring of copied chunks, and then the sweeps that wait to be built.
template <int Keys, bool Raw>
struct ScanMemory {
  static constexpr int kKeySlabs = Keys / kSlab, kMostSlabs = Keys <= 128 ? 2 : 1;
  static constexpr int kPanelsEach = Raw ? 2 : kPanels;

  struct alignas(1024) Built {
    ShortPanel panels[kKeySlabs * kPanels];
    float decays[Keys];
  };
  struct Tokens {
    uint4 record[kChunk * kRecordPieces];
    Padded<BFloat16, kChunk, kSlab> values[kMostSlabs];  // v or dO, in their own type.
  };
  struct alignas(1024) TokensAndPanels {
    ShortPanel panels[kKeySlabs * 2];
    Tokens tokens;
  };
  using Copied = std::conditional_t<Raw, TokensAndPanels, Tokens>;
  using Sweeps = RawSweep[Keys / kSweep];

  static size_t bytes(int stages, int lookahead) {
    return (stages + lookahead) * sizeof(Copied) +
           (Raw ? 0 : stages * sizeof(Built) + lookahead * sizeof(Sweeps));
  }

  __device__ __forceinline__ static Built* built() { return dynamic_shared<Built>(); }
  __device__ __forceinline__ static Copied* ring(const Job& job) {
    return reinterpret_cast<Copied*>(built() + (Raw ? 0 : job.stages));
  }
  __device__ __forceinline__ static Sweeps* sweeps(const Job& job) {
    return reinterpret_cast<Sweeps*>(ring(job) + job.stages + job.lookahead);
  }
  __device__ __forceinline__ static int next_in_ring(const Job& job, int slot) {
    return slot + 1 == job.stages + job.lookahead ? 0 : slot + 1;
  }
  __device__ __forceinline__ static Tokens& tokens_of(Tokens& copied) { return copied; }
  __device__ __forceinline__ static Tokens& tokens_of(TokensAndPanels& copied) {
    return copied.tokens;
  }
};

constexpr int kMostLookahead = 3;

template <int Keys, bool Raw, Direction Way, bool ReadsQuery>
class Feed {
  using Memory = ScanMemory<Keys, Raw>;
  static constexpr int kTeams = Handover::kGroupThreads / kTileLanes;
  static constexpr int kOwnSweeps = ceil_div(Keys / kSweep, kTeams);
  static constexpr int kMove = Way == kForward ? kChunk : -kChunk;

 public:
  __device__ __forceinline__ Feed(const Job& job, const Route& route)
      : job_(job),
        route_(route),
        course_(job.spans.steps_of(route.leg), Way == kForward),
        q_(job.q, route.leg.row, course_.step_at(0), route.head / job.group),
        k_(job.k, route.leg.row, course_.step_at(0), route.head / job.group),
        g_(job.g, route.leg.row, course_.step_at(0), route.head, job.g.dtype == DType::float32),
        first_token_(job.token_at(route.leg.row, course_.step_at(0))),
        record_(job.record(route.head, first_token_, Way) + thread()),
        values_(piece_of(values(), route.head, route.first_slab * kSlab)),
        raw_q_(piece_of(job.q, route.head / job.group, 0)),
        raw_k_(piece_of(job.k, route.head / job.group, 0)) {}

  __device__ __forceinline__ void run() {
    const Handover handover(job_.stages);
#pragma unroll 1
    for (int turn = 0; turn < job_.lookahead; ++turn) fetch(turn, turn);
    if constexpr (!Raw) {
#pragma unroll
      for (int i = 0; i < kOwnSweeps; ++i) {
        gates_[i] =
            Gates<4>(job_, GateParameters<4>(job_, route_.head, sweep(i) * kSweep + own_channel()));
      }
    }
#pragma unroll 1
    for (int turn = 0, place = 0; turn < course_.chunks; ++turn) {
      wait_for_oldest();
      if constexpr (Raw) {
        PanelProducts::publish();
        handover.producer_acquire(turn);
        handover.producer_commit(turn);
        fetch(turn + job_.lookahead, 0);
      } else {
        Tokens tokens[kOwnSweeps];
        sync_wave();
#pragma unroll
        for (int i = 0; i < kOwnSweeps; ++i) read(turn, place, i, tokens[i]);
        sync_wave();
        handover.producer_acquire(turn);
        fetch(turn + job_.lookahead, place);
#pragma unroll
        for (int i = 0; i < kOwnSweeps; ++i)
          build(turn, i, tokens[i], Memory::built()[handover.stage(turn)]);
        PanelProducts::publish();
        handover.producer_commit(turn);
        place = place + 1 == job_.lookahead ? 0 : place + 1;
      }
    }
    handover.producer_tail(course_.chunks);
  }

 private:
  struct Tokens {
    Quad q, k, log2_decays;
  };

  __device__ __forceinline__ static int thread() { return threadIdx.x % Handover::kGroupThreads; }
  __device__ __forceinline__ static int sweep(int i) { return i * kTeams + tile_team() % kTeams; }
  __device__ __forceinline__ static bool has_sweep(int i) { return sweep(i) * kSweep < Keys; }
  /// Of a chunk of a slab, each thread copies one piece.
  __device__ __forceinline__ static int piece_token() { return thread() / 8; }
  __device__ __forceinline__ static int piece_column() { return thread() % 8 * 8; }

  __device__ __forceinline__ const Strided<4>& values() const {
    return Way == kForward ? job_.v : job_.grads.out;
  }
  __device__ __forceinline__ const uint16_t* piece_of(const Strided<4>& tensor, int head,
                                                      int column) const {
    return tensor.at<uint16_t>(route_.leg.row, course_.step_at(0) + piece_token(), head,
                               column + piece_column());
  }

  __device__ __forceinline__ void wait_for_oldest() const {
    static_assert(kMostLookahead == 3);
    if (job_.lookahead == 3) return wait_for_copies<2>();
    job_.lookahead == 2 ? wait_for_copies<1>() : wait_for_copies<0>();
  }

  /// The turns come in order. `place` is that of their sweeps.
  __device__ __forceinline__ void fetch(int turn, int place) {
    if (turn < course_.chunks) {
      const int tokens = course_.tokens_at(turn);
      auto& copied = Memory::ring(job_)[slot_];
      fetch_tokens(Memory::tokens_of(copied), tokens);
      if constexpr (Raw) {
        fetch_panels(copied.panels, tokens);
      } else {
        fetch_sweeps(Memory::sweeps(job_)[place], tokens);
      }
      slot_ = Memory::next_in_ring(job_, slot_);
    }
    group_copies();
  }

  __device__ __forceinline__ void fetch_tokens(typename Memory::Tokens& to, int tokens) {
    const int pieces = job_.record_pieces(Way);
#pragma unroll
    for (int first = 0; first < kChunk * kRecordPieces; first += Handover::kGroupThreads) {
      const int piece = first + thread();
      if (piece < kChunk * pieces)
        start_copy(to.record + piece, record_ + first, piece < tokens * pieces);
    }
    const int columns = job_.value_size - route_.first_slab * kSlab - piece_column();
#pragma unroll
    for (int slab = 0; slab < Memory::kMostSlabs; ++slab) {
      if (slab > 0 && blockDim.x == 2 * Handover::kGroupThreads) break;
      start_copy(to.values[slab].at(piece_token(), piece_column()), values_ + slab * kSlab,
                 piece_token() < tokens && slab * kSlab < columns);
    }
    record_ += kMove * pieces, values_ += kMove * values().strides[1];
  }

  __device__ __forceinline__ void fetch_panels(ShortPanel* panels, int tokens) {
#pragma unroll
    for (int slab = 0; slab < Memory::kKeySlabs; ++slab) {
      const bool present = piece_token() < tokens && slab * kSlab + piece_column() < job_.key_size;
      const auto copy = [&](Panel panel, const uint16_t* from) {
        start_copy(panels[slab * 2 + panel].at(piece_token(), piece_column()), from + slab * kSlab,
                   present);
      };
      if (ReadsQuery) copy(kQuery, raw_q_);
      copy(kKey, raw_k_);
    }
    raw_q_ += kMove * job_.q.strides[1], raw_k_ += kMove * job_.k.strides[1];
  }

  __device__ __forceinline__ void fetch_sweeps(typename Memory::Sweeps& sweeps, int tokens) {
#pragma unroll
    for (int i = 0; i < kOwnSweeps; ++i) {
      if (!has_sweep(i)) break;
      RawSweep& to = sweeps[sweep(i)];
      if (ReadsQuery) q_.fetch(job_, to.q, sweep(i) * kSweep, tokens);
      k_.fetch(job_, to.k, sweep(i) * kSweep, tokens);
      if (!job_.gate_per_head) g_.fetch(job_, &to.g, sweep(i) * kSweep, tokens);
    }
    q_.move(kMove), k_.move(kMove), g_.move(kMove);
  }

  __device__ __forceinline__ void read(int turn, int place, int i, Tokens& to) const {
    if (!has_sweep(i)) return;
    const RawSweep& raw = Memory::sweeps(job_)[place][sweep(i)];
    if (job_.gate_per_head) {
#pragma unroll
      for (int n = 0; n < 4 * kStep; ++n) to.log2_decays[n / 4][n % 4] = 0;
    } else {
      raw.read_log2_decays<false>(job_, gates_[i], course_.tokens_at(turn), to.log2_decays);
    }
    if (ReadsQuery) raw.read(raw.q, job_.q.dtype, to.q);
    raw.read(raw.k, job_.q.dtype, to.k);
  }

  /// Logarithms are only ever added, so that a gate of -inf is like any other.
  __device__ __forceinline__ void build(int turn, int own, Tokens& tokens,
                                        typename Memory::Built& to) const {
    if (!has_sweep(own)) return;
    const int step = own_step(), channel = sweep(own) * kSweep + own_channel();
    Quad written;
    float whole = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Quad& logs = tokens.log2_decays;
      const float sum = (logs[0][c] + logs[1][c]) + (logs[2][c] + logs[3][c]);
      const float beside = shuffle_xor(sum, 8), across = shuffle_xor(sum + beside, 16);
      float before = (step & 1 ? beside : 0) + (step & 2 ? across : 0);
      float after = (step & 1 ? 0 : beside) + (step & 2 ? 0 : across);
      if (c == step) whole = (sum + beside) + across;
#pragma unroll
      for (int i = kStep - 1; i >= 0; --i) {
        written[i][c] = tokens.k[i][c] * fast_exp2(after);
        after += logs[i][c];
      }
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        const float since_start = fast_exp2(before += logs[i][c]);
        tokens.k[i][c] *= since_start;
        if (ReadsQuery) tokens.q[i][c] *= since_start;
      }
    }
    ShortPanel* panels = to.panels + channel / kSlab * kPanels;
    if (ReadsQuery) store(panels[kQuery], panels[kQueryLow], channel % kSlab, tokens.q);
    store(panels[kKey], panels[kKeyLow], channel % kSlab, tokens.k);
    store(panels[kWrite], panels[kWriteLow], channel % kSlab, written);

    const uint32_t number = (course_.begin - route_.leg.steps.begin) / kChunk;
    float decay =
        Math::lasting_decay(whole * std::numbers::ln2_v<float>, number + course_.chunk_at(turn));
    if (job_.gate_per_head) {
      const uint4* record = job_.record(route_.head, first_token_ + int64_t{turn} * kMove, Way);
      decay = reinterpret_cast<const Factors*>(record)->decay;
    }
    to.decays[decay_place(channel + step)] = decay;
  }

  __device__ __forceinline__ static void store(ShortPanel& high, ShortPanel& low, int column,
                                               const Quad& operand) {
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      uint2 highs, lows;
      split_pair(operand[i][0], operand[i][1], highs.x, lows.x);
      split_pair(operand[i][2], operand[i][3], highs.y, lows.y);
      *reinterpret_cast<uint2*>(high.at(own_step() * kStep + i, column)) = highs;
      *reinterpret_cast<uint2*>(low.at(own_step() * kStep + i, column)) = lows;
    }
  }

  const Job& job_;
  const Route& route_;
  const Course course_;
  SweepSource q_, k_, g_;
  const int64_t first_token_;
  // Where this thread's next copies come from.
  const uint4* record_;
  const uint16_t *values_, *raw_q_, *raw_k_;
  int slot_ = 0;
  Gates<4> gates_[kOwnSweeps];
};

}  // namespace polykern::kda::tensor_cores
