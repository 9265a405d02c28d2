// The decayed Gram matrices of a chunk with a gate for each channel, in float32. A team takes two
// chunks of one head in turn, and each lane one step of four tokens in an eighth of the channels.
//
// A lane compares its own tokens by multiplying each key by one decay after another. Between steps,
// the decay is split at the steps' ends, so no factor is ever above 1. The six pairs of steps take
// two rounds: each step with the one before it, and then (2,0), (3,1) and, on step 0's lanes,
// (3,0).
#include "math/reductions.cuh"
#include "ops/kda/gpu/tensor_cores/raw_tokens.cuh"
#include "ops/kda/gpu/tensor_cores/records.cuh"

namespace polykern::kda::tensor_cores {
namespace {

constexpr int kTeams = 2, kThreads = kTeams * kTileLanes, kResident = 4;
constexpr int kTeamTokens = kStretch / kTeams, kSweepsAhead = 2;

struct TeamMemory {
  RawSweep sweeps[kSweepsAhead];
  float4 sums[kTileLanes][kReaders * kStep + 1];
  ChunkDots dots;
  float squares[kChunk], biases[kKdaMaxHeadSize];
};

template <class T>
class ChunkGrams {
  /// [reader and its token, earlier token]
  using Block = float[kReaders * kStep][kStep];

 public:
  __device__ __forceinline__ ChunkGrams(const Job& job, int64_t row, int64_t step, int tokens,
                                        int head)
      : job_(job),
        row_(row),
        step_(step),
        tokens_(tokens),
        head_(head),
        q_(job.q, row, step, head / job.group),
        k_(job.k, row, step, head / job.group),
        g_(job.g, row, step, head, 0, job.g.dtype == DType::float32),
        memory_(dynamic_shared<TeamMemory>()[tile_team()]),
        tokens_to_fetch_(tokens) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int sweep = 0; sweep < kSweepsAhead; ++sweep) fetch(memory_.sweeps[sweep]);
    const float rate = stage_gates();
    int slot = 0;
#pragma unroll 1
    for (int before = 0; before < tokens_; before += kChunk) {
      const int tokens = lesser(tokens_ - before, kChunk), token = tile_lane() % kChunk;
      const AnyFloat beta(
          job_.beta, job_.beta.offset(row_, step_ + before + lesser(token, tokens - 1), head_));
      sums_ = {};
#pragma unroll 1
      for (int channel = 0; channel < job_.key_size; channel += kSweep, slot ^= 1)
        add_sweep(memory_.sweeps[slot], {rate, memory_.biases + channel + own_channel()}, tokens);
      gather_all();
      write_records(job_, head_, job_.token_at(row_, step_ + before), tokens, memory_.dots,
                    {memory_.squares[token], memory_.dots.rows[kKeys][token][token],
                     beta.value(job_.beta.dtype)});
    }
  }

 private:
  __device__ __forceinline__ static int far_reader() { return own_step() ? own_step() : 3; }
  __device__ __forceinline__ static int far_writer() { return own_step() == 3; }
  __device__ __forceinline__ static float of_step(float value, int step) {
    return team_shuffle(value, (step * 8 + tile_lane() % 8) % kTileLanes);
  }

  /// Returns the rate.
  __device__ __forceinline__ float stage_gates() const {
    float rate = 1;
#pragma unroll 1
    for (int first = 0; first < job_.key_size; first += 4 * kTileLanes) {
      const GateParameters<4> parameters(job_, head_, first + tile_lane(), kTileLanes);
      rate = parameters.rate(job_);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        memory_.biases[first + i * kTileLanes + tile_lane()] = parameters.bias(job_, i);
    }
    sync_wave();
    return rate;
  }

  /// The next sweep, of this chunk or the next.
  __device__ __forceinline__ void fetch(RawSweep& to) {
    const auto all = [&](auto whole) {
      q_.fetch<whole()>(job_, to.q, channel_to_fetch_, tokens_to_fetch_);
      k_.fetch<whole()>(job_, to.k, channel_to_fetch_, tokens_to_fetch_);
      g_.fetch<whole()>(job_, &to.g, channel_to_fetch_, tokens_to_fetch_);
    };
    if (tokens_to_fetch_ >= kChunk && channel_to_fetch_ + kSweep <= job_.key_size) {
      all(std::true_type{});
    } else if (tokens_to_fetch_ > 0) {
      all(std::false_type{});
    }
    group_copies();
    if ((channel_to_fetch_ += kSweep) < job_.key_size) return;
    channel_to_fetch_ = 0, tokens_to_fetch_ -= kChunk;
    q_.move(kChunk), k_.move(kChunk), g_.move(kChunk);
  }

  __device__ __forceinline__ void add_sweep(RawSweep& raw, const Gates<4>& gates, int tokens) {
    wait_for_copies<kSweepsAhead - 1>();
    sync_wave();
    Quad q, k, log2_decays;
    raw.read_log2_decays<true>(job_, gates, tokens, log2_decays);
    constexpr DType kType = std::is_same_v<T, BFloat16> ? DType::bfloat16 : DType::float16;
    raw.read(raw.q, kType, q), raw.read(raw.k, kType, k);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float reads[kReaders * kStep], writes[kStep], since_start = 1;
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        const float decay = fast_exp2(log2_decays[i][c]);
        writes[i] = k[i][c];
#pragma unroll
        for (int j = 0; j < kStep; ++j) {
          if (j > i) continue;
          if (j < i) writes[j] *= decay;
          sums_.own[kKeys * kStep + i][j] += k[i][c] * writes[j];
          sums_.own[kQueries * kStep + i][j] += q[i][c] * writes[j];
        }
        sums_.squares[i] += q[i][c] * q[i][c];
        since_start *= decay;
        reads[kKeys * kStep + i] = k[i][c] * since_start;
        reads[kQueries * kStep + i] = q[i][c] * since_start;
      }
      add_earlier_steps(reads, writes, since_start);
    }
    sync_wave();
    fetch(raw);
  }

  /// The reads are decayed from their step's start, and the writes to its end.
  __device__ __forceinline__ void add_earlier_steps(const float (&reads)[kReaders * kStep],
                                                    const float (&writes)[kStep], float whole) {
    const int step = own_step();
    const float first = of_step(whole, 1), second = of_step(whole, 2);
    const float between = step == 0 ? first * second : step == 2 ? first : second;
    float near[kStep], far[kStep];
#pragma unroll
    for (int j = 0; j < kStep; ++j) {
      near[j] = of_step(writes[j], step + 3);
      far[j] = of_step(writes[j], far_writer()) * between;
    }
#pragma unroll
    for (int i = 0; i < kReaders * kStep; ++i) {
      const float read = of_step(reads[i], far_reader());
#pragma unroll
      for (int j = 0; j < kStep; ++j)
        sums_.near[i][j] += reads[i] * near[j], sums_.far[i][j] += read * far[j];
    }
  }

  /// Sums a block over the step's lanes, a row for each. No reader is -1.
  __device__ __forceinline__ void gather(const Block& block, int reader, int writer) const {
    sync_wave();
#pragma unroll
    for (int i = 0; i < kReaders * kStep; ++i)
      store_pairs<4>(&memory_.sums[tile_lane()][i].x, block[i]);
    sync_wave();
    const int row = tile_lane() % 8;
    float sums[kStep] = {};
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      float terms[kStep];
      load_pairs<4>(&memory_.sums[own_step() * 8 + lane][row].x, terms);
#pragma unroll
      for (int j = 0; j < kStep; ++j) sums[j] += terms[j];
    }
    if (reader < 0) return;
    store_pairs<4>(&memory_.dots.rows[row / kStep][reader * kStep + row % kStep][writer * kStep],
                   sums);
  }

  __device__ __forceinline__ void gather_all() const {
    const int step = own_step();
    gather(sums_.own, step, step);
    gather(sums_.near, step ? step : -1, step - 1);
    gather(sums_.far, step == 1 ? -1 : far_reader(), far_writer());
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const float sum = wave_sum(sums_.squares[i], 8);
      if (own_channel() == 0) memory_.squares[step * kStep + i] = sum;
    }
    sync_wave();
  }

  const Job& job_;
  const int64_t row_, step_;
  const int tokens_, head_;
  SweepSource q_, k_, g_;
  TeamMemory& memory_;
  int tokens_to_fetch_, channel_to_fetch_ = 0;
  struct {
    Block own, near, far;
    float squares[kStep];
  } sums_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    chunk_records_by_channel(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_stretch(job, job.round_heads, [&](const Stretch& stretch, uint32_t, int head) {
    const int before = uniform_team() * kTeamTokens;
    if (before >= stretch.tokens) return;
    ChunkGrams<T>(job, job.sequences.row_of(stretch.sequence), stretch.step + before,
                  lesser(stretch.tokens - before, kTeamTokens), job.first_head + head)
        .run();
  });
}

}  // namespace

void records_by_channel(const Context& context, const Job& job) {
  const int64_t blocks = job.schedule.blocks_for(Schedule::kStretches, job.round_heads, kResident);
  with_half_type(job.q.dtype, [&]<class T>(T) {
    launch(context, chunk_records_by_channel<T>, {blocks, kThreads, kTeams * sizeof(TeamMemory)},
           job);
  });
}

}  // namespace polykern::kda::tensor_cores
