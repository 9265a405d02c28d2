// Turns tokens into records. A team takes one chunk of one head, each lane a few channels of every
// token. A lane keeps the earlier tokens' writes and decays them as it goes, so no factor is ever
// above 1. Sums over channels give L and M, and then each of 16 lanes solves for one column of
// (I + L)^-1 by substitution. All of it is float32.
//
// Tokens go in a loop of four at a time, since unrolled code outgrows the instruction cache.
#include "math/reductions.cuh"
#include "ops/kda/gpu/staged_tokens.cuh"

namespace polykern::kda {
namespace {

constexpr int kTeams = 4;
constexpr int kStep = 4, kSteps = kChunk / kStep;

template <int Width>
__device__ __forceinline__ float dot(const float (&a)[Width], const float (&b)[Width]) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int c = 1; c < Width; ++c) sum += a[c] * b[c];
  return sum;
}

template <class T, int Width>
struct alignas(16) TeamMemory {
  /// One sweep of channels.
  StagedTokens<T, Width * kTileLanes, sizeof(T), Width> q, k;
  StagedTokens<T, Width * kTileLanes, sizeof(float), Width> g;
  /// What turns raw q, k and k into the operands q, -k and w, before any decay.
  float factors[kOperands][kChunk];
  /// One over their squared norms, or 0 for none.
  float inverse_squares[kOperands][kChunk];
  /// -L and M. The extra row puts them in different banks.
  float mixes[kMixes][kChunk + 1][kChunk];
};

/// `In` is the type in which q and k are staged.
template <class T, class In, int Width>
class Preparation {
  using Memory = TeamMemory<T, Width>;
  static constexpr int kSweep = Width * kTileLanes;
  using Row = float[Width];
  using Rows = Row[kStep];

 public:
  __device__ __forceinline__ Preparation(const Job& job, const Piece& chunk, uint32_t slot,
                                         int head, Memory& memory)
      : job_(job),
        chunk_(chunk),
        head_(head),
        record_(job.record<T>(slot, head)),
        memory_(memory) {}

  __device__ __forceinline__ void run() const {
    const int64_t step = chunk_.begin + lesser(tile_lane() / 2, chunk_.tokens - 1);
    const AnyFloat beta(job_.beta, job_.beta.offset(chunk_.row, step, head_));
    const Survey survey = kScaled<T> ? job_.survey(chunk_.sequence, head_) : Survey{};
    GateParameters<Width> gate(job_, head_, tile_lane() * Width);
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
    set_factors(squares, beta.value(job_.beta.dtype), survey);
    sync_wave();
#pragma unroll 1
    for (int first = 0; first < job_.padded_keys; first += kSweep) {
      const int channel = first + tile_lane() * Width;
      if (first > 0) {
        gate = GateParameters<Width>(job_, head_, channel);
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
    group_copies();
    wait_for_copies<0>();
    sync_wave();
  }

  template <class Staged>
  __device__ __forceinline__ static void read(Staged& staged, int token, Row& to) {
    load_pairs<Width>(&staged.template own<In>(token), to);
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

  __device__ __forceinline__ void set_factors(float squares, float raw_beta,
                                              const Survey& survey) const {
    const Units units = kScaled<T> ? Units(job_, survey) : Units();
    const int token = tile_lane() / 2, is_key = tile_lane() % 2;
    const float norm = norm_factor(job_, squares);
    const Math::Sigmoid beta = activate_beta(job_, raw_beta);
    record_.norm_factors[token][is_key] = norm;
    record_.betas[token][is_key] = is_key ? beta.slope : beta.value;
    const auto set = [&](Operand operand, float factor) {
      const float square = squares * factor * factor;
      memory_.factors[operand][token] = factor;
      memory_.inverse_squares[operand][token] = square > 1e-15f ? fast_reciprocal(square) : 0;
    };
    set(is_key ? kMinusKey : kQuery,
        norm * (is_key ? -units.write : float(job_.scale) * Units::inverse(units.query)));
    if (is_key) set(kWrite, norm * beta.value * Units::inverse(units.write));

    if constexpr (kScaled<T>) {
      // A chunk whose q or k is all far below its unit would lose its precision.
      const float peak = job_.l2norm ? 1 : __uint_as_float(is_key ? survey.key : survey.query);
      const uint32_t kind = 0x55555555u << is_key, present = team_ballot(squares > 0);
      const uint32_t strong = team_ballot(squares * norm * norm > 0x1p-18f * peak * peak);
      if (token == 0 && (present & kind) && !(strong & kind)) {
        atomicMax(&job_.survey(chunk_.sequence, head_).out_of_range, 1u);
      }
    }
  }

  /// Takes one sweep of channels through the chunk.
  __device__ __forceinline__ void walk(int channel, const GateParameters<Width>& gate) const {
    Panel<T>* operands = record_.panels(job_.padded_keys) + channel / kSlab * kOperands;
    const int column = channel % kSlab;
    const float rate = gate.rate(job_);
    Row bias, log_decay = {}, since_start;
#pragma unroll
    for (int c = 0; c < Width; ++c) bias[c] = gate.bias(job_, c), since_start[c] = 1;
    Rows earlier[kSteps - 1] = {};  // The writes of the steps so far, the latest first.

#pragma unroll 1
    for (int first = 0;; first += kStep) {
      Rows decays, reads[kMixes], writes;
      memory_.g.with_held_type(job_.g, [&]<class Held>(Held) {
#pragma unroll
        for (int i = 0; i < kStep; ++i)
          load_pairs<Width>(&memory_.g.template own<Held>(first + i), decays[i]);
      });
      turn_into_decays(decays, bias, rate, chunk_.tokens - first, log_decay);

      SumsByLane<kStep * kStep> own;
      Row since_step;
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        Row &q = reads[kScores][i], &k = reads[kSolve][i], whole_q, whole_k;
        read(memory_.q, first + i, q), read(memory_.k, first + i, k);
#pragma unroll
        for (int c = 0; c < Width; ++c) {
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
        for (int c = 0; c < Width; ++c)
          since_step[c] = i ? since_step[c] * decays[i][c] : decays[i][c];
        multiply(q, q, since_step), multiply(whole_q, q, since_start);
        multiply(k, k, since_step), multiply(whole_k, k, since_start);
        store_pairs<Width>(operands[kQuery].at(first + i, column), whole_q);
        store_pairs<Width>(operands[kMinusKey].at(first + i, column), whole_k);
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
          store_pairs<Width>(operands[kWrite].at(j, column), write);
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
    for (int c = 0; c < Width; ++c) {
      record_.decays()[decay_place(channel + c)] = Math::lasting_decay(log_decay[c], chunk_.index);
    }
  }

  __device__ __forceinline__ static void multiply(Row& product, const Row& a, const Row& b) {
#pragma unroll
    for (int c = 0; c < Width; ++c) product[c] = a[c] * b[c];
  }

  __device__ __forceinline__ void turn_into_decays(Rows& gates, const Row& bias, float rate,
                                                   int tokens, Row& log_decay) const {
    const auto for_each = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < kStep * Width; ++i)
        body(gates[i / Width][i % Width], i / Width, i % Width);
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
    float column[kChunk], likeness = 0;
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
      likeness = fmaxf(likeness, own * own * memory_.inverse_squares[kMinusKey][i]);
    }
    if constexpr (kScaled<T>) report_conditioning(j, mix, likeness);
  }

  __device__ __forceinline__ void report_conditioning(int j, int mix, float likeness) const {
    const auto& inverse = memory_.inverse_squares;
    const float score = memory_.mixes[kScores][j][j],
                both = inverse[kMinusKey][j] * inverse[kWrite][j];
    const float erased = both > 0 ? rsqrtf(both) : 0;  // beta |k|^2
    const float cancelled =
        score * score * inverse[kQuery][j] * inverse[kWrite][j] * erased * (2 - erased);
    // The fourth power tells repeats from keys that only lean one way. The last token has no later
    // one.
    const float cosine_squared = likeness * inverse[kWrite][j];
    const float alike = cosine_squared * cosine_squared * chunk_.tokens *
                        fast_reciprocal(greater(chunk_.tokens - 1, 1));
    const float share = mix == kSolve ? alike : cancelled;
    const uint32_t sum = wave_sum(fminf(fmaxf(share, 0), 2), kChunk) * Survey::kOne;
    Survey& survey = job_.survey(chunk_.sequence, head_);
    if (j == 0)
      atomicAdd(mix == kSolve ? &survey.key_likeness : &survey.query_cancelled, 0ull + sum);
  }

  const Job& job_;
  const Piece chunk_;
  const int head_;
  Record<T>& record_;
  Memory& memory_;
};

template <class T, class In, int Width>
__global__ void __launch_bounds__(kTeams* kTileLanes, Width == 4 ? 3 : 4)
    prepare_chunks(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<T>(job, [&](uint32_t item) {
    uint32_t slot = item * kTeams + tile_team();
    const int head = job.first_head + split_off(slot, job.round_heads);
    const Piece chunk = job.chunks.find(job, slot);
    if (chunk.tokens == 0 || !job.wants(chunk.sequence, head)) return;
    auto& memory = dynamic_shared<TeamMemory<T, Width>>()[tile_team()];
    Preparation<T, In, Width>(job, chunk, slot, head, memory).run();
  });
}

template <class T, class In, int Width>
void launch_prepare(const Context& context, const Round& round) {
  const int64_t items = ceil_div(round.chunks.count * round.round_heads, kTeams);
  launch_job(context, prepare_chunks<T, In, Width>, round, items, kTeams * kTileLanes,
             kTeams * sizeof(TeamMemory<T, Width>));
}

}  // namespace

template <>
void prepare<Float16>(const Context& context, const Round& round) {
  const auto from = [&]<class In>(In) {
    if (round.padded_keys == kSlab) return launch_prepare<Float16, In, 2>(context, round);
    launch_prepare<Float16, In, kTightShared ? 2 : 4>(context, round);
  };
  with_half_type(round.q.dtype, from);
}

template <>
void prepare<float>(const Context& context, const Round& round) {
  launch_prepare<float, float, 2>(context, round);
}

}  // namespace polykern::kda
