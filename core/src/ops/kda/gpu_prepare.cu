// Turns tokens into the records of chunks.cuh. 32 lanes take one chunk of one head, each lane a few
// channels of every token. A lane keeps the earlier tokens' writes and decays them step by step,
// so no factor is ever above 1. Sums over channels give L and M, and then each of 16 lanes solves
// for one column of (I + L)^-1 by substitution. All of it is float32.
#include "gpu/wave.cuh"
#include "ops/kda/chunks.cuh"

namespace polykern::kda {
namespace {

constexpr int kTeams = 4;

/// One lane's channels of a chunk's tokens, zero outside it. `In` is void for any dtype and
/// strides.
template <class In, int Width>
class Columns {
 public:
  __device__ __forceinline__ void load(const Strided<4>& tensor, const Piece& chunk, int head,
                                       int channel, int size) {
    const In* from = tensor.at<In>(chunk.row, chunk.begin, head, channel);
    const int tokens = channel < size ? chunk.tokens : 0;
#pragma unroll
    for (int t = 0; t < kChunk; ++t, from += tensor.strides[1]) {
      rows_[t] = t < tokens ? Pack<In, Width>::load(from) : Pack<In, Width>{};
    }
  }

  __device__ __forceinline__ void get(int token, float* values) const {
    if constexpr (sizeof(In) == 2) {
      uint32_t words[Width / 2];
      memcpy(words, &rows_[token], sizeof words);
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) unpack_pair<In>(words[i], values + 2 * i);
    } else {
      rows_[token].unpack(values);
    }
  }

 private:
  Pack<In, Width> rows_[kChunk];
};

template <int Width>
class Columns<void, Width> {
 public:
  __device__ __forceinline__ void load(const Strided<4>& tensor, const Piece& chunk, int head,
                                       int channel, int size) {
    with_stored_type(tensor.dtype, [&]<class In>(In) {
#pragma unroll
      for (int c = 0; c < Width; ++c) {
        const In* from = tensor.at<In>(chunk.row, chunk.begin, head, channel + c);
        const int tokens = channel + c < size ? chunk.tokens : 0;
#pragma unroll
        for (int t = 0; t < kChunk; ++t, from += tensor.strides[1]) {
          values_[t][c] = to_float(t < tokens ? *from : In{});
        }
      }
    });
  }

  __device__ __forceinline__ void get(int token, float* values) const {
#pragma unroll
    for (int c = 0; c < Width; ++c) values[c] = values_[token][c];
  }

 private:
  float values_[kChunk][Width];
};

template <int Width, class T>
__device__ __forceinline__ void store_rounded(T* to, const float* values) {
  if constexpr (sizeof(T) == 2) {
    uint32_t words[Width / 2];
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    Pack<T, Width> pack;
    memcpy(&pack, words, sizeof words);
    pack.store(to);
  } else {
    Pack<T, Width>::of(values).store(to);
  }
}

template <int Width>
__device__ __forceinline__ float dot(const float (&a)[Width], const float (&b)[Width]) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int c = 1; c < Width; ++c) sum += a[c] * b[c];
  return sum;
}

struct alignas(16) TeamMemory {
  /// What turns raw q into the operand q, raw k into -k, and raw k into w.
  struct alignas(16) {
    float query, minus_key, write;
  } factors[kChunk];
  /// The squared norms of the operands q, k and w.
  float squares[kOperands][kChunk];
  /// Row i starts at i * i, and holds M[i][0], -L[i][0], M[i][1], and so on up to M[i][i].
  float mixes[kChunk * kChunk];

  __device__ __forceinline__ float score(int i, int j) const { return mixes[i * i + 2 * j]; }
  __device__ __forceinline__ float minus_overlap(int i, int j) const {
    return mixes[i * i + 2 * j + 1];
  }
};

template <class T, class In, int Width>
class Preparation {
  static constexpr int kSweep = Width * kTileLanes;
  using Rows = float[kChunk][Width];

 public:
  __device__ __forceinline__ Preparation(const Job& job, const Piece& chunk, uint32_t slot,
                                         int head, TeamMemory& memory)
      : job_(job),
        chunk_(chunk),
        head_(head),
        record_(job.record<T>(slot, head)),
        memory_(memory) {}

  __device__ __forceinline__ void run() {
    const int token = tile_lane() / 2;
    const AnyFloat beta(
        job_.beta,
        job_.beta.offset(chunk_.row, chunk_.begin + lesser(token, chunk_.tokens - 1), head_));
    // The norms must be whole before the first sweep over the channels ends.
    float squares = 0;
    for (int first = kSweep; first < job_.padded_keys; first += kSweep) {
      load_keys(first + tile_lane() * Width);
      squares += sum_squares();
    }
#pragma unroll 1
    for (int first = 0; first < job_.padded_keys; first += kSweep) {
      const int channel = first + tile_lane() * Width;
      Rows decays;
      load_keys(channel);
      load_gates(channel, decays);
      turn_into_decays(channel, decays);
      if (first == 0) set_factors(squares + sum_squares(), beta.value(job_.beta.dtype));
      walk(channel, decays, first > 0);
    }
    sync_wave();
    solve();
    if constexpr (kScaled<T>) report_conditioning();
  }

 private:
  __device__ __forceinline__ void load_keys(int channel) {
    q_.load(job_.q, chunk_, head_ / job_.group, channel, job_.key_size);
    k_.load(job_.k, chunk_, head_ / job_.group, channel, job_.key_size);
  }

  template <class Stored, int Count>
  __device__ __forceinline__ void load_gates_as(int channel, Rows& gates) const {
    Columns<Stored, Count> raw;
    raw.load(job_.g, chunk_, head_, channel, job_.key_size);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      raw.get(t, gates[t]);
#pragma unroll
      for (int c = Count; c < Width; ++c) gates[t][c] = gates[t][0];
    }
  }

  __device__ __forceinline__ void load_gates(int channel, Rows& gates) const {
    if constexpr (std::is_void_v<In>) {
      load_gates_as<void, Width>(channel, gates);
    } else if (job_.g.inner_stride() == 0) {
      load_gates_as<void, 1>(channel, gates);
    } else {
      with_stored_type(job_.g.dtype,
                       [&]<class Stored>(Stored) { load_gates_as<Stored, Width>(channel, gates); });
    }
  }

  __device__ __forceinline__ void turn_into_decays(int channel, Rows& gates) const {
    const float rate = read_rate(job_, head_), lower_bound = job_.lower_bound;
    float bias[Width], sums[Width] = {};
#pragma unroll
    for (int c = 0; c < Width; ++c) bias[c] = read_gate_bias(job_, head_, channel + c);
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll
      for (int i = 0; i < kChunk * Width; ++i) {
        float& g = gates[i / Width][i % Width];
        g = Math::gate<gate()>(g + bias[i % Width], rate, lower_bound).log_decay;
      }
    });
    if (chunk_.tokens < kChunk) {
#pragma unroll
      for (int i = 0; i < kChunk * Width; ++i) {
        if (i / Width >= chunk_.tokens) gates[i / Width][i % Width] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk * Width; ++i) {
      float& g = gates[i / Width][i % Width];
      sums[i % Width] += g;
      g = ScalarMath::exp(g);
    }
#pragma unroll
    for (int c = 0; c < Width; ++c) sums[c] = Math::lasting_decay(sums[c], chunk_.index);
    store_rounded<Width>(&record_.slab(channel / kSlab).decay[channel % kSlab], sums);
  }

  /// Lane 2t gets q[t]'s, and lane 2t + 1 gets k[t]'s.
  __device__ __forceinline__ float sum_squares() const {
    SumsByLane sums;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      float values[Width];
      (i % 2 ? k_ : q_).get(i / 2, values);
      sums.push(i, dot(values, values));
    }
    return sums.sum();
  }

  __device__ __forceinline__ void set_factors(float squares, float raw_beta) const {
    const Units units = job_.units<T>(chunk_.sequence, head_);
    const int token = tile_lane() / 2, is_key = tile_lane() % 2;
    const float norm = norm_factor(job_, squares), beta = activate_beta(job_, raw_beta).value;
    record_.norm_factors[token][is_key] = norm;
    const auto set = [&](float& to, Operand operand, float factor) {
      to = factor;
      memory_.squares[operand][token] = squares * factor * factor;
    };
    auto& factors = memory_.factors[token];
    if (is_key) {
      record_.betas[token] = beta;
      set(factors.minus_key, kMinusKey, -norm * units.write);
      set(factors.write, kWrite, norm * beta / units.write);
    } else {
      set(factors.query, kQuery, norm * float(job_.scale) / units.query);
    }

    if constexpr (kScaled<T>) {
      Survey& survey = job_.survey(chunk_.sequence, head_);
      const float peak = job_.l2norm ? 1 : __uint_as_float(is_key ? survey.key : survey.query);
      const float share = squares * (norm / peak) * (norm / peak);
      const LaneMask kind = 0x55555555u << is_key;
      const LaneMask faint = ballot(squares > 0), strong = ballot(share > 0x1p-18f);
      if (token == 0 && (faint & kind) && !(strong & kind)) atomicMax(&survey.out_of_range, 1u);
    }
    sync_wave();
  }

  /// Each row of `rows` starts as its token's decay, and ends as its decayed write.
  __device__ __forceinline__ void walk(int channel, Rows& rows, bool add) const {
    auto& operands = record_.slab(channel / kSlab).operands;
    const int column = channel % kSlab;
    SumsByLane sums;
    const auto push = [&](int index, float value) {
      sums.push(index % kTileLanes, value);
      if (index % kTileLanes + 1 < kTileLanes) return;
      float& mix = memory_.mixes[index / kTileLanes * kTileLanes + tile_lane()];
      mix = add ? mix + sums.sum() : sums.sum();
    };

    float since_start[Width];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const auto factors = memory_.factors[i];
      float q[Width], k[Width], decay[Width], decayed_q[Width], decayed_k[Width];
      q_.get(i, q);
      k_.get(i, k);
#pragma unroll
      for (int c = 0; c < Width; ++c) {
        decay[c] = rows[i][c];
        since_start[c] = i ? since_start[c] * decay[c] : decay[c];
        rows[i][c] = k[c] * factors.write;
        decayed_q[c] = (q[c] *= factors.query) * since_start[c];
        decayed_k[c] = (k[c] *= factors.minus_key) * since_start[c];
      }
      store_rounded<Width>(&operands[kQuery][i][column], decayed_q);
      store_rounded<Width>(&operands[kMinusKey][i][column], decayed_k);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        if (j >= i) continue;
#pragma unroll
        for (int c = 0; c < Width; ++c) rows[j][c] *= decay[c];
        push(i * i + 2 * j, dot(q, rows[j]));
        push(i * i + 2 * j + 1, dot(k, rows[j]));
      }
      push(i * i + 2 * i, dot(q, rows[i]));
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) store_rounded<Width>(&operands[kWrite][j][column], rows[j]);
  }

  /// The upper 16 lanes write M.
  __device__ __forceinline__ void solve() const {
    const int j = tile_lane() % kChunk, mix = tile_lane() / kChunk;
    float column[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      float below = 0;
#pragma unroll
      for (int m = 0; m < kChunk; ++m) {
        if (m < i) below += memory_.minus_overlap(i, m) * column[m];
      }
      column[i] = i == j ? 1 : below;
      const float score = j <= i ? memory_.score(i, j) : 0;
      round_into(record_.mixes[mix][i][j], mix == kSolve ? below : score);
    }
  }

  __device__ __forceinline__ void report_conditioning() const {
    const auto& squares = memory_.squares;
    const int j = tile_lane() % kChunk;
    const auto cosine_squared = [&](float product, float square) {
      const float whole = square * squares[kWrite][j];
      return whole > 1e-30f ? product * product * fast_reciprocal(whole) : 0;
    };
    float likeness = 0;
#pragma unroll
    for (int i = 1; i < kChunk; ++i) {
      const float overlap = j < i ? memory_.minus_overlap(i, j) : 0;
      likeness = fmaxf(likeness, cosine_squared(overlap, squares[kMinusKey][i]));
    }
    const float erased = sqrtf(squares[kMinusKey][j] * squares[kWrite][j]);
    const float cancelled =
        cosine_squared(memory_.score(j, j), squares[kQuery][j]) * erased * (2 - erased);

    // The last token has no later one to be like.
    const float share =
        tile_lane() < kChunk ? likeness * chunk_.tokens / greater(chunk_.tokens - 1, 1) : cancelled;
    const float sum = wave_sum(fminf(fmaxf(share, 0), 2), kChunk) * Survey::kOne;
    Survey& survey = job_.survey(chunk_.sequence, head_);
    if (j > 0) return;
    atomicAdd(tile_lane() < kChunk ? &survey.key_likeness : &survey.query_cancelled,
              static_cast<unsigned long long>(sum));
  }

  const Job& job_;
  const Piece chunk_;
  const int head_;
  Record<T>& record_;
  TeamMemory& memory_;
  Columns<In, Width> q_, k_;
};

template <class T, class In, int Width>
__global__ void __launch_bounds__(kTeams* kTileLanes, 3)
    prepare_chunks(const POLYKERN_GRID_CONSTANT Job job) {
  __shared__ TeamMemory memory[kTeams];
  for_each_item<T>(job, [&](uint32_t item) {
    uint32_t slot = item * kTeams + tile_team();
    const int head = job.first_head + split_off(slot, job.round_heads);
    const Piece chunk = job.chunks.find(job, slot);
    if (chunk.tokens == 0 || !job.wants(chunk.sequence, head)) return;
    Preparation<T, In, Width>(job, chunk, slot, head, memory[tile_team()]).run();
  });
}

void launch_prepare(const Context& context, void (*kernel)(Job), const Round& round) {
  const int64_t items = ceil_div(round.chunks.count * round.round_heads, kTeams);
  launch_job(context, kernel, round, items, kTeams * kTileLanes);
}

template <class In>
auto packed_kernel(const Round& round) {
  return round.padded_keys == kSlab ? prepare_chunks<Float16, In, 2>
                                    : prepare_chunks<Float16, In, 4>;
}

}  // namespace

template <>
void prepare<Float16>(const Context& context, const Round& round) {
  const bool coarse = round.q.dtype == DType::bfloat16;
  launch_prepare(context, coarse ? packed_kernel<BFloat16>(round) : packed_kernel<Float16>(round),
                 round);
}

template <>
void prepare<float>(const Context& context, const Round& round) {
  launch_prepare(context, prepare_chunks<float, void, 2>, round);
}

}  // namespace polykern::kda
