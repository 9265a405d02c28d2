// Turns tokens into records. A team takes one chunk of one head, each lane a few channels of every
// token. A lane keeps the earlier tokens' writes and decays them as it goes, so no factor is ever
// above 1. Sums over channels give L and M, and then each of 16 lanes solves for one column of
// (I + L)^-1 by substitution. All of it is float32.
//
// Tokens go in a loop of four at a time, since unrolled code outgrows the instruction cache.
#include "math/reductions.cuh"
#include "ops/kda/gpu/float32/staged_tokens.cuh"

namespace polykern::kda::float32 {
namespace {

constexpr int kTeams = 4, kWidth = 2, kSweep = kWidth * kTileLanes;
constexpr int kStep = 4, kSteps = kChunk / kStep;

__device__ __forceinline__ float dot(const float (&a)[kWidth], const float (&b)[kWidth]) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int c = 1; c < kWidth; ++c) sum += a[c] * b[c];
  return sum;
}

struct alignas(16) TeamMemory {
  /// One sweep of channels.
  StagedTokens<kSweep, kWidth> q, k, g;
  /// What turns raw q, k and k into the operands q, -k and w, before any decay.
  float factors[kOperands][kChunk];
  /// -L and M. The extra row puts them in different banks.
  float mixes[kMixes][kChunk + 1][kChunk];
};

class Preparation {
  using Memory = TeamMemory;
  using Row = float[kWidth];
  using Rows = Row[kStep];

 public:
  __device__ __forceinline__ Preparation(const Job& job, const Piece& chunk, uint32_t slot,
                                         int head, Memory& memory)
      : job_(job), chunk_(chunk), head_(head), record_(job.record(slot, head)), memory_(memory) {}

  __device__ __forceinline__ void run() const {
    const int64_t step = chunk_.begin + lesser(tile_lane() / 2, chunk_.tokens - 1);
    const AnyFloat beta(job_.beta, job_.beta.offset(chunk_.row, step, head_));
    GateParameters<kWidth> gate(job_, head_, tile_lane() * kWidth);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      memory_.mixes[tile_lane() / kChunk][i][tile_lane() % kChunk] = 0;
    // The norms need every sweep. Taking the first one last leaves it staged.
    float squares = 0;
#pragma unroll 1
    for (int first = job_.padded_keys - kSweep; first >= 0; first -= kSweep) {
      stage(first, first == 0);
      squares += sum_squares();
    }
    set_factors(squares, beta.value(job_.beta.dtype));
    sync_wave();
#pragma unroll 1
    for (int first = 0; first < job_.padded_keys; first += kSweep) {
      const int channel = first + tile_lane() * kWidth;
      if (first > 0) {
        gate = GateParameters<kWidth>(job_, head_, channel);
        stage(first, true);
      }
      walk(channel, gate);
    }
    sync_wave();
    solve();
  }

 private:
  __device__ __forceinline__ void stage(int first, bool with_gates) const {
    const auto window = [&](const Strided<4>& tensor, int head) {
      return Window{tensor, tensor.offset(chunk_.row, chunk_.begin, head, first), chunk_.tokens,
                    job_.key_size - first};
    };
    const int query_head = job_.group == 1 ? head_ : head_ / job_.group;
    sync_wave();
    memory_.q.fetch(window(job_.q, query_head));
    memory_.k.fetch(window(job_.k, query_head));
    if (with_gates) memory_.g.fetch(window(job_.g, head_));
    sync_wave();
  }

  __device__ __forceinline__ static void read(StagedTokens<kSweep, kWidth>& staged, int token,
                                              Row& to) {
    load_pairs<kWidth>(&staged.own(token), to);
  }

  /// Lane 2t gets q[t]'s, and lane 2t + 1 gets k[t]'s.
  __device__ __forceinline__ float sum_squares() const {
    SumsByLane<> sums;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      Row values;
      read(i % 2 ? memory_.k : memory_.q, i / 2, values);
      sums.push(i, dot(values, values));
    }
    return sums.sum();
  }

  __device__ __forceinline__ void set_factors(float squares, float raw_beta) const {
    const int token = tile_lane() / 2, is_key = tile_lane() % 2;
    const float norm = norm_factor(job_, squares);
    const Math::Sigmoid beta = activate_beta(job_, raw_beta);
    record_.norm_factors[token][is_key] = norm;
    record_.betas[token][is_key] = is_key ? beta.slope : beta.value;
    memory_.factors[is_key ? kMinusKey : kQuery][token] = norm * (is_key ? -1 : float(job_.scale));
    if (is_key) memory_.factors[kWrite][token] = norm * beta.value;
  }

  /// Takes one sweep of channels through the chunk.
  __device__ __forceinline__ void walk(int channel, const GateParameters<kWidth>& gate) const {
    Panel* operands = record_.panels(job_.padded_keys) + channel / kSlab * kOperands;
    const int column = channel % kSlab;
    const float rate = gate.rate(job_);
    Row bias, log_decay = {}, since_start;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) bias[c] = gate.bias(job_, c), since_start[c] = 1;
    Rows earlier[kSteps - 1] = {};  // The writes of the steps so far, the latest first.

#pragma unroll 1
    for (int first = 0;; first += kStep) {
      Rows decays, reads[kMixes], writes;
#pragma unroll
      for (int i = 0; i < kStep; ++i) read(memory_.g, first + i, decays[i]);
      turn_into_decays(decays, bias, rate, chunk_.tokens - first, log_decay);

      SumsByLane<kStep * kStep> own;
      Row since_step;
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        Row &q = reads[kScores][i], &k = reads[kSolve][i], whole_q, whole_k;
        read(memory_.q, first + i, q), read(memory_.k, first + i, k);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          writes[i][c] = k[c] * memory_.factors[kWrite][first + i];
          q[c] *= memory_.factors[kQuery][first + i];
          k[c] *= memory_.factors[kMinusKey][first + i];
        }
#pragma unroll
        for (int j = 0; j < kStep; ++j) {
          if (j >= i) continue;
          multiply(writes[j], writes[j], decays[i]);
          own.push(i * i + 2 * j, dot(q, writes[j]));
          own.push(i * i + 2 * j + 1, dot(k, writes[j]));
        }
        own.push(i * i + 2 * i, dot(q, writes[i]));
#pragma unroll
        for (int c = 0; c < kWidth; ++c)
          since_step[c] = i ? since_step[c] * decays[i][c] : decays[i][c];
        multiply(q, q, since_step), multiply(whole_q, q, since_start);
        multiply(k, k, since_step), multiply(whole_k, k, since_start);
        store_pairs<kWidth>(operands[kQuery].at(first + i, column), whole_q);
        store_pairs<kWidth>(operands[kMinusKey].at(first + i, column), whole_k);
      }
      add_own_step(first, own.sum());

#pragma unroll
      for (int age = kSteps - 1; age > 0; --age) {
        if (age * kStep <= first)
          add_earlier_step(first, first - age * kStep, reads, earlier[age - 1]);
      }
      if (first + kStep == kChunk) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          const int age = kSteps - 1 - j / kStep;
          Row& write = age ? earlier[age - 1][j % kStep] : writes[j % kStep];
          if (age) multiply(write, write, since_step);
          store_pairs<kWidth>(operands[kWrite].at(j, column), write);
        }
        break;
      }
#pragma unroll
      for (int j = (kSteps - 1) * kStep - 1; j >= kStep; --j) {
        multiply(earlier[j / kStep][j % kStep], earlier[j / kStep - 1][j % kStep], since_step);
      }
      memcpy(earlier[0], writes, sizeof writes);
      multiply(since_start, since_start, since_step);
    }

#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      record_.decays()[decay_place(channel + c)] = Math::lasting_decay(log_decay[c], chunk_.index);
    }
  }

  __device__ __forceinline__ static void multiply(Row& product, const Row& a, const Row& b) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) product[c] = a[c] * b[c];
  }

  __device__ __forceinline__ void turn_into_decays(Rows& gates, const Row& bias, float rate,
                                                   int tokens, Row& log_decay) const {
    const auto for_each = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < kStep * kWidth; ++i)
        body(gates[i / kWidth][i % kWidth], i / kWidth, i % kWidth);
    };
    with_gate(job_.gate, [&](auto gate) {
      for_each([&](float& g, int, int c) {
        g = Math::gate<decltype(gate)::value>(g + bias[c], rate, job_.lower_bound).log_decay;
      });
    });
    if (tokens < kStep) for_each([&](float& g, int t, int) { g = t < tokens ? g : 0; });
    float greatest = 0;
    for_each([&](float& g, int, int c) {
      greatest = fmaxf(greatest, g);
      log_decay[c] += g;
      g = ScalarMath::exp(g);
    });
    check_log_decay(job_, greatest);
  }

  /// Row i's sums start at lane i * i, and are M[i][0], -L[i][0], M[i][1] and so on.
  __device__ __forceinline__ void add_own_step(int first, float sum) const {
    const int lane = tile_lane(), i = (lane >= 1) + (lane >= 4) + (lane >= 9), place = lane - i * i;
    if (lane < kStep * kStep)
      memory_.mixes[place % 2 ? kSolve : kScores][first + i][first + place / 2] += sum;
  }

  /// Both the reads and the writes are decayed to the start of the reads' step.
  __device__ __forceinline__ void add_earlier_step(int first_row, int first_column,
                                                   const Rows (&reads)[kMixes],
                                                   const Rows& writes) const {
    SumsByLane<> sums;
#pragma unroll
    for (int n = 0; n < kTileLanes; ++n) {
      sums.push(n, dot(reads[n / (kStep * kStep)][n / kStep % kStep], writes[n % kStep]));
    }
    const int n = tile_lane();
    memory_.mixes[n / (kStep * kStep)][first_row + n / kStep % kStep][first_column + n % kStep] +=
        sums.sum();
  }

  /// Each lane writes one column of one mix.
  __device__ __forceinline__ void solve() const {
    const int j = tile_lane() % kChunk, mix = tile_lane() / kChunk;
    float column[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      // The diagonal's 1 enters through `own`.
      const float own = memory_.mixes[mix][i][j];
      float overlaps[kChunk], sum = own;
#pragma unroll
      for (int m = 0; m < kChunk; ++m) {
        if (m >= i) continue;
        if (m % 4 == 0) Pack<float, 4>::load(&memory_.mixes[kSolve][i][m]).unpack(overlaps + m);
        sum += overlaps[m] * column[m];
      }
      column[i] = sum;
      round_into(*record_.mixes[mix].at(i, j), mix == kSolve ? sum : own);
    }
  }

  const Job& job_;
  const Piece chunk_;
  const int head_;
  Record& record_;
  Memory& memory_;
};

__global__ void __launch_bounds__(kTeams* kTileLanes, 4)
    prepare_chunks(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t slot = blockIdx.x * kTeams + tile_team();
  const int head = job.first_head + split_off(slot, job.round_heads);
  const Piece chunk = job.chunks.find(job, slot);
  if (chunk.tokens == 0) return;
  Preparation(job, chunk, slot, head, dynamic_shared<TeamMemory>()[tile_team()]).run();
}

}  // namespace

void prepare(const Context& context, const Job& job) {
  const int64_t blocks = ceil_div(job.chunks.count * job.round_heads, kTeams);
  launch(context, prepare_chunks, {blocks, kTeams * kTileLanes, kTeams * sizeof(TeamMemory)}, job);
}

}  // namespace polykern::kda::float32
