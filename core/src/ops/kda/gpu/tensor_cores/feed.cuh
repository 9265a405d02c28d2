// The producers of scan.cuh. Four teams copy each chunk's record and values to shared memory a few
// chunks ahead. With a gate for each channel they also build the operands Q, K and W there, each
// team for 32 channels, so that those never cross global memory. That takes longer than a turn, so
// where the registers allow, two such groups take alternate chunks.
#pragma once

#include "gpu/tile/panel_products.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
#include "ops/kda/gpu/tensor_cores/routes.cuh"

namespace polykern::kda::tensor_cores {

/// The panels of a slab of keys. Raw operands have only the first two, and K serves as W. One wgmma
/// reads neighbours: Q and K for outputs, and otherwise both parts of K or of W.
template <bool Paired>
struct Panels {
  static constexpr int kQuery = 0, kKey = Paired ? 1 : 2, kQueryLow = Paired ? 2 : 1, kKeyLow = 3;
  static constexpr int kWrite = 4, kWriteLow = 5;
};
constexpr int kPanels = 6;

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

  /// Hopper moves registers from producers to consumers.
  static constexpr int producers_on(bool hopper) { return hopper && !Raw && Keys <= 128 ? 2 : 1; }
  static constexpr int kProducers = producers_on(POLYKERN_HOPPER);

  POLYKERN_INLINE static int ring_size(const Job& job) { return job.stages + job.lookahead; }
  static size_t bytes(const Job& job) {
    return ring_size(job) * sizeof(Copied) +
           (Raw ? 0 : job.stages * sizeof(Built) + job.lookahead * sizeof(Sweeps));
  }

  __device__ __forceinline__ static Built* built() { return dynamic_shared<Built>(); }
  __device__ __forceinline__ static Copied* ring(const Job& job) {
    return reinterpret_cast<Copied*>(built() + (Raw ? 0 : job.stages));
  }
  __device__ __forceinline__ static Sweeps* sweeps(const Job& job) {
    return reinterpret_cast<Sweeps*>(ring(job) + ring_size(job));
  }
  __device__ __forceinline__ static Tokens& tokens_of(Tokens& copied) { return copied; }
  __device__ __forceinline__ static Tokens& tokens_of(TokensAndPanels& copied) {
    return copied.tokens;
  }
};

/// The next of `count` places, `step` on.
__device__ __forceinline__ int next_place(int place, int count, int step = 1) {
  return place + step >= count ? place + step - count : place + step;
}

template <int Keys, bool Raw, bool Outputs>
class Feed {
  using Memory = ScanMemory<Keys, Raw>;
  using Panel = Panels<Outputs || Raw>;
  static constexpr int kTeams = Handover::kGroupThreads / kTileLanes;
  static constexpr int kOwnSweeps = ceil_div(Keys / kSweep, kTeams);
  static constexpr int kProducers = Memory::kProducers;

 public:
  /// This group takes the turns from `first_turn` on.
  __device__ __forceinline__ Feed(const Job& job, const Route& route, int first_turn)
      : job_(job),
        route_(route),
        course_(job.spans.steps_of(route.leg), ahead()),
        first_turn_(first_turn),
        whole_turns_(job.key_size == Keys ? course_.chunks - 1 : 0),
        q_(job.q, route.leg.row, first_step(), route.head / job.group, sweep(0) * kSweep),
        k_(job.k, route.leg.row, first_step(), route.head / job.group, sweep(0) * kSweep),
        g_(job.g, route.leg.row, first_step(), route.head, sweep(0) * kSweep,
           job.g.dtype == DType::float32),
        record_(job.record(route.head, job.token_at(route.leg.row, first_step()), way()) +
                thread()),
        values_(piece_of(values(), route.head, route.first_slab * kSlab)),
        raw_q_(piece_of(job.q, route.head / job.group, 0)),
        raw_k_(piece_of(job.k, route.head / job.group, 0)),
        slot_(first_turn) {}

  __device__ __forceinline__ void run() {
    const Handover handover(job_.stages, job_.slabs);
#pragma unroll 1
    for (int turn = first_turn_; turn < job_.lookahead; turn += kProducers) fetch(turn, turn);
    if constexpr (!Raw) {
#pragma unroll
      for (int i = 0; i < kOwnSweeps; ++i) {
        gates_[i] =
            Gates<4>(job_, GateParameters<4>(job_, route_.head, sweep(i) * kSweep + own_channel()));
      }
    }
    int turn = first_turn_;
#pragma unroll 1
    for (int place = first_turn_; turn < course_.chunks; turn += kProducers) {
      wait_for_all_but(job_.lookahead / kProducers - 1);
      if constexpr (Raw) {
        PanelProducts::publish();
        handover.producer_acquire(turn);
        handover.producer_commit(turn);
        fetch(turn + job_.lookahead, place);
      } else {
        handover.producer_acquire(turn);
        sync_wave();
#pragma unroll
        for (int i = 0; i < kOwnSweeps; ++i) {
          if (has_sweep(i)) build(turn, place, i, Memory::built()[handover.stage(turn)]);
        }
        PanelProducts::publish();
        handover.producer_commit(turn);
        sync_wave();
        fetch(turn + job_.lookahead, place);
        place = next_place(place, job_.lookahead, kProducers);
      }
    }
    for (; turn < course_.chunks + job_.stages; turn += kProducers) handover.producer_acquire(turn);
  }

 private:
  __device__ __forceinline__ Direction way() const { return Outputs ? kForward : route_.way; }
  __device__ __forceinline__ bool ahead() const { return way() == kForward; }
  __device__ __forceinline__ bool reads_query() const { return Outputs || !ahead(); }
  __device__ __forceinline__ int64_t first_step() const { return course_.step_at(first_turn_); }
  __device__ __forceinline__ int move() const { return (ahead() ? kChunk : -kChunk) * kProducers; }

  __device__ __forceinline__ static int thread() { return threadIdx.x % Handover::kGroupThreads; }
  __device__ __forceinline__ static int sweep(int i) { return i * kTeams + tile_team() % kTeams; }
  __device__ __forceinline__ static bool has_sweep(int i) {
    return Keys >= kTeams * kSweep || sweep(i) * kSweep < Keys;
  }
  /// Of a chunk of a slab, each thread copies one piece.
  __device__ __forceinline__ static int piece_token() { return thread() / 8; }
  __device__ __forceinline__ static int piece_column() { return thread() % 8 * 8; }

  __device__ __forceinline__ const Strided<4>& values() const {
    return ahead() ? job_.v : job_.grads.out;
  }
  __device__ __forceinline__ const uint16_t* piece_of(const Strided<4>& tensor, int head,
                                                      int column) const {
    return tensor.at<uint16_t>(route_.leg.row, first_step() + piece_token(), head,
                               column + piece_column());
  }

  /// The turns come in order. `place` is that of their sweeps.
  __device__ __forceinline__ void fetch(int turn, int place) {
    const auto all = [&](auto whole, int tokens) {
      auto& copied = Memory::ring(job_)[slot_];
      fetch_tokens<whole()>(Memory::tokens_of(copied), tokens);
      if constexpr (Raw) {
        fetch_panels<whole()>(copied.panels, tokens);
      } else {
        fetch_sweeps<whole()>(Memory::sweeps(job_)[place], tokens);
      }
    };
    // Only the first and the last turn can lack tokens.
    if (turn > 0 && turn < whole_turns_) {
      all(std::true_type{}, kChunk);
    } else if (turn < course_.chunks) {
      all(std::false_type{}, course_.tokens_at(turn));
    }
    group_copies();
    slot_ = next_place(slot_, Memory::ring_size(job_), kProducers);
    record_ += move() * record_pieces(), values_ = moved(values_, move(), pitch_of(values()));
    raw_q_ = moved(raw_q_, move(), pitch_of(job_.q));
    raw_k_ = moved(raw_k_, move(), pitch_of(job_.k));
    q_.move(move()), k_.move(move()), g_.move(move());
  }

  __device__ __forceinline__ int record_pieces() const {
    return Outputs ? kRecordPieces : job_.record_pieces(way());
  }

  template <bool Whole>
  __device__ __forceinline__ void fetch_tokens(typename Memory::Tokens& to, int tokens) {
    const int pieces = record_pieces();
#pragma unroll
    for (int first = 0; first < kChunk * kRecordPieces; first += Handover::kGroupThreads) {
      const int piece = first + thread();
      if (piece < kChunk * pieces)
        start_copy(to.record + piece, record_ + first, Whole || piece < tokens * pieces);
    }
    const int columns = job_.value_size - route_.first_slab * kSlab - piece_column();
#pragma unroll
    for (int slab = 0; slab < Memory::kMostSlabs; ++slab) {
      if (slab > 0 && job_.slabs == 1) break;
      start_copy(to.values[slab].at(piece_token(), piece_column()), values_ + slab * kSlab,
                 (Whole || piece_token() < tokens) && slab * kSlab < columns);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void fetch_panels(ShortPanel* panels, int tokens) {
#pragma unroll
    for (int slab = 0; slab < Memory::kKeySlabs; ++slab) {
      const bool present =
          Whole || (piece_token() < tokens && slab * kSlab + piece_column() < job_.key_size);
      const auto copy = [&](int panel, const uint16_t* from) {
        start_copy(panels[slab * 2 + panel].at(piece_token(), piece_column()), from + slab * kSlab,
                   present);
      };
      if (reads_query()) copy(Panel::kQuery, raw_q_);
      copy(Panel::kKey, raw_k_);
    }
  }

  template <bool Whole>
  __device__ __forceinline__ void fetch_sweeps(typename Memory::Sweeps& sweeps, int tokens) {
#pragma unroll
    for (int i = 0; i < kOwnSweeps; ++i) {
      if (!has_sweep(i)) break;
      RawSweep& to = sweeps[sweep(i)];
      if (reads_query()) q_.fetch<Whole>(job_, to.q, i * kTeams * kSweep, tokens);
      k_.fetch<Whole>(job_, to.k, i * kTeams * kSweep, tokens);
      if (!job_.gate_per_head) g_.fetch<Whole>(job_, &to.g, i * kTeams * kSweep, tokens);
    }
  }

  /// Logarithms are only ever added, so that a gate of -inf is like any other.
  __device__ __forceinline__ void build(int turn, int place, int own,
                                        typename Memory::Built& to) const {
    const RawSweep& raw = Memory::sweeps(job_)[place][sweep(own)];
    const int step = own_step(), channel = sweep(own) * kSweep + own_channel();
    Quad logs = {}, since_start, to_end, tokens;
    if (!job_.gate_per_head)
      raw.read_log2_decays<false>(job_, gates_[own], course_.tokens_at(turn), logs);
    raw.read(raw.k, job_.q.dtype, tokens);
    float whole = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float sum = (logs[0][c] + logs[1][c]) + (logs[2][c] + logs[3][c]);
      const float beside = shuffle_xor(sum, 8), across = shuffle_xor(sum + beside, 16);
      float before = (step & 1 ? beside : 0) + (step & 2 ? across : 0);
      float after = (step & 1 ? 0 : beside) + (step & 2 ? 0 : across);
      if (c == step) whole = (sum + beside) + across;
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        since_start[i][c] = fast_exp2(before += logs[i][c]);
        to_end[kStep - 1 - i][c] = fast_exp2(after);
        after += logs[kStep - 1 - i][c];
      }
    }
    ShortPanel* panels = to.panels + channel / kSlab * kPanels;
    const auto store = [&](const Quad& decays, int high, int low) {
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        const float *x = tokens[i], *d = decays[i];
        uint2 highs, lows;
        split_pair(x[0] * d[0], x[1] * d[1], highs.x, lows.x);
        split_pair(x[2] * d[2], x[3] * d[3], highs.y, lows.y);
        *reinterpret_cast<uint2*>(panels[high].at(step * kStep + i, channel % kSlab)) = highs;
        *reinterpret_cast<uint2*>(panels[low].at(step * kStep + i, channel % kSlab)) = lows;
      }
    };
    store(to_end, Panel::kWrite, Panel::kWriteLow);
    store(since_start, Panel::kKey, Panel::kKeyLow);
    const uint32_t number = (course_.begin - route_.leg.steps.begin) / kChunk;
    float decay =
        Math::lasting_decay(whole * std::numbers::ln2_v<float>, number + course_.chunk_at(turn));
    if (reads_query()) {
      raw.read(raw.q, job_.q.dtype, tokens);
      store(since_start, Panel::kQuery, Panel::kQueryLow);
    }
    if (job_.gate_per_head) {
      const int64_t token = job_.token_at(route_.leg.row, course_.step_at(turn));
      decay = reinterpret_cast<const Factors*>(job_.record(route_.head, token, way()))->decay;
    }
    to.decays[decay_place(channel + step)] = decay;
  }

  const Job& job_;
  const Route& route_;
  const Course<> course_;
  const int first_turn_, whole_turns_;
  SweepSource q_, k_, g_;
  // Where this thread's next copies come from.
  const uint4* record_;
  const uint16_t *values_, *raw_q_, *raw_k_;
  int slot_;
  Gates<4> gates_[kOwnSweeps];
};

}  // namespace polykern::kda::tensor_cores
