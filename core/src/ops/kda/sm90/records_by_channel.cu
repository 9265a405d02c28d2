// The decayed Gram matrices of a turn with a gate for each channel. A warp takes one turn of one
// head, and each lane a run of 8 tokens in an eighth of the channels.
//
// A lane compares its own tokens in float32, by multiplying each key by one decay after another.
// Pairs of runs go on tensor cores, at two levels: within each half of the turn, and between the
// halves. Their decay is split where the two sides meet, so no factor is ever above 1.
#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
#include "ops/kda/sm90/records.cuh"

namespace polykern::kda::sm90 {
namespace {

using Order = Interleaved<kTurn>;
constexpr int kRun = Order::kRun, kRuns = kTurn / kRun, kLevels = 2;

/// 32 channels of k and then of q, and their gates in either dtype.
struct Slice {
  Padded<BFloat16, kTurn, kReaders * kSweep> readers;
  Padded<float, kTurn, kSweep> gates;
};

/// 16 channels of a run, as split K or W and then split Q. The padding suits both the interleaved
/// stores and the loads.
struct RunOperands {
  Padded<BFloat16, kRun, kReaders * 2 * kTile> rows;
  uint4 padding[2];
};

struct WarpMemory {
  union {
    Slice slices[2];
    float4 sums[kTileLanes][kReaders * 2 * kRun + 2];
  };
  union {
    RunOperands operands[kLevels][kRuns];
    TurnDots dots;
  };
  union {
    float biases[kMostSize];
    float4 by_row[kTurn];
  };
  float raw_betas[kTurn];
};

#if POLYKERN_HOPPER
/// The rows of a tile of operands: a run's K and then its Q, or the W of two runs.
struct ReaderRows {
  RunOperands& run;

  __device__ __forceinline__ BFloat16* at(int row, int column) {
    return run.rows.at(row % kRun, row / kRun * 2 * kTile + column);
  }
};
struct WriterRows {
  RunOperands* first;
  int apart;

  __device__ __forceinline__ BFloat16* at(int row, int column) {
    return first[row / kRun * apart].rows.at(row % kRun, column);
  }
};

/// Starts a turn's first loads when it is made, and goes on to fetch its slices.
class TurnSource {
  using Pieces = RowPieces<Order, kTileLanes, 4>;

 public:
  __device__ __forceinline__ TurnSource(const Job& job, const Turn& turn, WarpMemory& memory)
      : tokens_(turn.tokens),
        beta_(job.beta, job.beta.offset(turn.row, turn.step + lesser(tile_lane(), tokens_ - 1),
                                        job.first_head + turn.head)),
        parameters_(job, job.first_head + turn.head, tile_lane(), kTileLanes),
        k_(Pieces::in(job.k, turn.row, turn.step, (job.first_head + turn.head) / job.group)),
        q_(Pieces::in(job.q, turn.row, turn.step, (job.first_head + turn.head) / job.group)),
        g_(Pieces::in(job.g, turn.row, turn.step, job.first_head + turn.head, job.gate_bytes())) {
#pragma unroll 1
    for (int sweep = 0; sweep < 2; ++sweep) fetch(job, sweep, memory);
  }

  /// Returns the rate.
  __device__ __forceinline__ float stage_parameters(const Job& job, WarpMemory& memory) const {
    sync_wave();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      memory.biases[i * kTileLanes + tile_lane()] = parameters_.bias(job, i);
    memory.raw_betas[tile_lane()] = beta_.value(job.beta.dtype);
    return parameters_.rate(job);
  }

  __device__ __forceinline__ void fetch(const Job& job, int sweep, WarpMemory& memory) const {
    constexpr int kPitch = sizeof(Slice::gates) / kTurn;
    if (sweep * kSweep < job.key_size) {
      Slice& to = memory.slices[sweep % 2];
      BFloat16* readers = to.readers.at(Pieces::row(), 8 * Pieces::piece());
      float* gates = to.gates.at(Pieces::row(), 4 * Pieces::piece());
      const char* g = g_ + sweep * kSweep * job.gate_bytes();
      const int pitch = pitch_of(job.g, job.gate_bytes());
      Pieces::fetch<kPitch>(readers, k_ + sweep * kSweep * 2, pitch_of(job.k), tokens_);
      Pieces::fetch<kPitch>(readers + kSweep, q_ + sweep * kSweep * 2, pitch_of(job.q), tokens_);
      Pieces::fetch<kPitch>(gates, g, pitch, tokens_);
      if (job.has_wide_gates()) Pieces::fetch<kPitch>(gates + kTile, g + 64, pitch, tokens_);
    }
    group_copies();
  }

 private:
  int tokens_;
  AnyFloat beta_;
  GateParameters<4> parameters_;
  const char *k_, *q_, *g_;
};

class TurnGrams {
 public:
  __device__ __forceinline__ TurnGrams(const Job& job, const TurnSource& source, WarpMemory& memory)
      : job_(job), source_(source), memory_(memory) {}

  /// Fills in the dots, and leaves the slices free.
  __device__ __forceinline__ TokenTerms run() {
    const float rate = source_.stage_parameters(job_, memory_);
    // The choice is made outside the loop, so that the gates' latency hides behind the products.
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll 1
      for (int channel = 0; channel < job_.key_size; channel += kTile)
        add_tile<gate()>(channel, rate);
    });
    check_log_decay(job_, greatest_gate_);
    const float query_squares = gather();
    return {query_squares, memory_.dots[kKeys].rows[tile_lane()][tile_lane()],
            memory_.raw_betas[tile_lane()]};
  }

 private:
  __device__ __forceinline__ static int own_run() { return tile_lane() % 4; }
  /// The two reading runs of a level, and its two writing ones.
  __device__ __forceinline__ static int reader_run(int level, int i) { return i ? 3 : 1 + level; }
  __device__ __forceinline__ static int writer_run(int level, int i) { return i * (2 - level); }

  /// Tokens past the end are zeros, so their gates reach nothing that is used.
  template <KdaGate Gate>
  __device__ __forceinline__ void add_tile(int first, float rate) {
    Slice& slice = memory_.slices[first / kSweep % 2];
    const int left = first % kSweep;
    wait_for_copies<1>();
    sync_wave();
    float gates[2][kRun], tokens[2][kReaders][kRun];
    if (job_.has_wide_gates()) {
#pragma unroll
      for (int n = 0; n < 2 * kRun; ++n)
        gates[n / kRun][n % kRun] =
            *slice.gates.at(Order::own_row(n % kRun), left + n / kRun * 8 + tile_row(0));
    } else {
#pragma unroll
      for (int c = 0; c < 2; ++c) load_run(slice.gates.at(tile_lane(), left / 2 + 4 * c), gates[c]);
    }
#pragma unroll
    for (int n = 0; n < 2 * kReaders; ++n)
      load_run(slice.readers.at(tile_lane(), n % 2 * kSweep + left + n / 2 * 8),
               tokens[n / 2][n % 2]);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const Gates<1> own(rate, memory_.biases + first + 8 * c + tile_row(0));
#pragma unroll
      for (float& gate : gates[c]) {
        if constexpr (Gate == kKdaGateLog) greatest_gate_ = fmaxf(greatest_gate_, gate);
        gate = fast_exp2(own.log2_decay<Gate>(job_, gate, 0));
      }
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) add_channel(gates[c], tokens[c][kKeys], tokens[c][kQueries], 8 * c);
    sync_wave();
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      WriterRows writers{memory_.operands[level], writer_run(level, 1)};
      const auto writes = SplitTile::load<Read::transposed, true>(writers, 0, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ReaderRows readers{memory_.operands[level][reader_run(level, i)]};
        const auto reads = SplitTile::load<Read::plain>(readers, 0, 0);
        // Within a half, each reading run has one writing run.
#pragma unroll
        for (int j = level ? 0 : i; j < (level ? 2 : i + 1); ++j) {
          const auto add = [&](const Part& left, const Part& right) {
            multiply_add_eight<BFloat16>(between_[level][i].x + 4 * j, left.words,
                                         right.words + 2 * j);
          };
          add(reads.low, writes.high), add(reads.high, writes.low), add(reads.high, writes.high);
        }
      }
    }
    if (left > 0) source_.fetch(job_, first / kSweep + 2, memory_);
  }

  __device__ __forceinline__ void add_channel(const float (&decays)[kRun], const float (&k)[kRun],
                                              const float (&q)[kRun], int column) {
    Accumulator writes, keys, queries;
    float whole = 1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      writes.x[i] = k[i];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (j > i) continue;
        if (j < i) writes.x[j] *= decays[i];
        own_[kKeys][i][j] += k[i] * writes.x[j], own_[kQueries][i][j] += q[i] * writes.x[j];
      }
      squares_[i] += q[i] * q[i];
      whole *= decays[i];
      keys.x[i] = k[i] * whole, queries.x[i] = q[i] * whole;
    }
    // The outer runs are a whole run away from the middle.
    const float beside = shuffle_xor(whole, 1), further = own_run() % 3 ? 1 : beside;
    const int token = Order::token(tile_lane());
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Accumulator either;
#pragma unroll
      for (int i = 0; i < kRun; ++i) either.x[i] = own_run() >> level & 1 ? keys.x[i] : writes.x[i];
      BFloat16* to = memory_.operands[level][token / kRun].rows.at(token % kRun, column);
      store_split_run(to, to + kTile, level ? either * further : either);
      store_split_run(to + 2 * kTile, to + 3 * kTile, level ? queries * further : queries);
    }
  }

  /// Returns the sum of the squares of this lane's token's q.
  __device__ __forceinline__ float gather() {
    const int row = tile_row(0), run = own_run();
    sync_wave();
#pragma unroll
    for (int n = 0; n < kReaders * 2 * kRun; ++n) {
      const int half = n / kRun % 2, i = n % kRun;
      if (4 * half <= i)
        store_pairs<4>(&memory_.sums[tile_lane()][n].x, own_[n / 16][i] + 4 * half);
    }
    sync_wave();
#pragma unroll
    for (int n = 0; n < kReaders * 2; ++n) {
      float sums[4] = {};
#pragma unroll
      for (int other = 0; other < 8; ++other) {
        float terms[4];
        load_pairs<4>(&memory_.sums[4 * other + run][n * kRun + row].x, terms);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = other ? sums[j] + terms[j] : terms[j];
      }
      store_pairs<4>(memory_.dots[n / 2].at(run * kRun + row, run * kRun + n % 2 * 4), sums);
    }
#pragma unroll
    for (int n = 0; n < kLevels * 2 * 4; ++n) {
      const int level = n / 8, i = n / 4 % 2, j = n / 2 % 2, reader = n % 2;
      if (level == 0 && i != j) continue;
      store_pairs<2>(memory_.dots[reader].at(reader_run(level, i) * kRun + row,
                                             writer_run(level, j) * kRun + tile_column(0)),
                     between_[level][i].x + n % 4 * 2);
    }
    sum_over_rows(squares_);
    sync_wave();
    return team_shuffle(squares_[0], tile_lane() % kRun * 4 + tile_lane() / kRun);
  }

  const Job& job_;
  const TurnSource& source_;
  WarpMemory& memory_;
  float own_[kReaders][kRun][kRun] = {}, squares_[kRun] = {}, greatest_gate_ = 0;
  Accumulator between_[kLevels][2] = {};
};
#endif

template <int Size>
__global__ void __launch_bounds__(kWarpsByChannel* kTileLanes, 1)
    turn_records_by_channel(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  __builtin_assume(job.key_size == Size);
  WarpMemory& memory = hopper::held_shared<WarpMemory>()[uniform_team()];
  job.order.start();
  uint32_t round = 0;
  Turn turn(job, round);
  if (turn.tokens == 0) return;
  TurnSource source(job, turn, memory);
#pragma unroll 1
  while (turn.tokens > 0) {
    const int head = job.first_head + turn.head, tokens = turn.tokens;
    const int64_t first = job.token_at(turn.row, turn.step);
    const uint32_t rounds = round;
    const TokenTerms terms = TurnGrams(job, source, memory).run();
    // The next turn's loads run during this one's solve.
    turn = Turn(job, round);
    if (turn.tokens > 0) source = TurnSource(job, turn, memory);
    write_record(job, head, first, tokens, memory.dots, memory.by_row, terms);
    job.order.report(rounds);
  }
#endif
}

}  // namespace

void records_by_channel(const Context& context, const Job& job) {
  const auto kernel =
      job.key_size == kSlab ? turn_records_by_channel<kSlab> : turn_records_by_channel<kMostSize>;
  launch(context, kernel, job.order.grid(sizeof(WarpMemory)), job);
}

}  // namespace polykern::kda::sm90
