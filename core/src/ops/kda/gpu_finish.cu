// Takes the records' gradients back to q, k, g and beta: gpu_prepare.cu in reverse, in float32. A
// block takes one stretch of one query head, chunk by chunk and value head by value head, with a
// thread for each channel. Each write is followed forward through the decays and its gradient
// back. A gate's gradient is thus a sum of terms that all hold its decay, and nothing cancels.
#include "gpu/wave.cuh"
#include "ops/kda/staged_tokens.cuh"

namespace polykern::kda {
namespace {

/// Sums over channels, for each token. Lane 2t + i holds the i-th of a pair.
enum Pair {
  kAlongNorms,   // q . dq and k . dk
  kBetaAndGate,  // k . dw, and the gradient of the log decay
  kPairs
};

template <class T, int Keys>
struct Stage {
  static constexpr int kCount = kScaled<T> && Keys <= 128 ? 2 : 1;

  Record<T> record;  // Without its slabs.
  // Each comes in as an input, and goes out as that input's gradient.
  StagedTokens<T, Keys, sizeof(T)> q, k;
  StagedTokens<T, Keys, sizeof(float)> g;

  __device__ __forceinline__ void fetch(const Job& job, const Piece& chunk, int head,
                                        Record<T>& from) {
    for (int i = threadIdx.x; i < sizeof record / 16; i += Keys) {
      start_copy(reinterpret_cast<uint4*>(&record) + i, reinterpret_cast<uint4*>(&from) + i);
    }
    auto& slab = from.slab(threadIdx.x / kSlab);
#pragma unroll
    for (auto& grads : slab.operand_grads) prefetch(grads[threadIdx.x % kSlab]);
    prefetch(slab.decay + threadIdx.x % kSlab);
    q.fetch(job.q, chunk, head / job.group, job.key_size);
    k.fetch(job.k, chunk, head / job.group, job.key_size);
    g.fetch(job.g, chunk, head, job.key_size);
    group_copies();
  }
};

template <class T, int Keys>
struct BlockMemory {
  Stage<T, Keys> stages[Stage<T, Keys>::kCount];
  float sums[Keys / kTileLanes][kPairs][kTileLanes];
  float2 group_sums[kChunk][Keys];  // Of dq and dk. Only there if value heads share them.
};

template <class T, int Keys>
class ChunkGradients {
  static constexpr int kWidth = 16 / sizeof(T);

 public:
  /// Starts the loads that bypass the stage.
  __device__ __forceinline__ ChunkGradients(const Job& job, const Piece& chunk, int head,
                                            Record<T>& record, Stage<T, Keys>& stage)
      : job_(job),
        chunk_(chunk),
        head_(head),
        channel_(threadIdx.x),
        memory_(*dynamic_shared<BlockMemory<T, Keys>>()),
        stage_(stage) {
    auto& slab = record.slab(channel_ / kSlab);
#pragma unroll
    for (int i = 0; i < kOperands * kChunk; i += kWidth) {
      grads_[i / kChunk][i % kChunk / kWidth] =
          Pack<T, kWidth>::load(&slab.operand_grads[i / kChunk][channel_ % kSlab][i % kChunk]);
    }
    by_decay_ = slab.decay[channel_ % kSlab];
    rate_ = read_rate(job, head);
    bias_ = read_gate_bias(job, head, job.gate_per_head ? 0 : channel_);
  }

  /// Returns this thread's terms of the gradients of dt_bias and A_log.
  __device__ __forceinline__ float2 run() {
    load();
    follow_state();
    SumsByLane sums[kPairs];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float by_write = follow_write(j);
      sums[kAlongNorms].push(2 * j, q_[j] * dq_[j]);
      sums[kAlongNorms].push(2 * j + 1, k_[j] * dk_[j]);
      sums[kBetaAndGate].push(2 * j, k_[j] * by_write);
      sums[kBetaAndGate].push(2 * j + 1, dg_[j]);
    }
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      memory_.sums[tile_team()][pair][tile_lane()] = sums[pair].sum();
    }
    float2 parameters = job_.gate_per_head ? float2{} : pass_gate();
    __syncthreads();
    if (tile_team() == 0) write_per_head(total(kBetaAndGate), parameters);
    pass_norms();
    write();
    return parameters;
  }

 private:
  __device__ __forceinline__ void fill_past_end(Column& column, float value) const {
    if (chunk_.tokens == kChunk) return;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) column[t] = t < chunk_.tokens ? column[t] : value;
  }

  __device__ __forceinline__ void load() {
    stage_.g.read(job_.g, decay_);
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll
      for (float& x : decay_) x = ScalarMath::exp(gated<gate()>(x).log_decay);
    });
    fill_past_end(decay_, 1);
    stage_.q.read(job_.q, q_);
    stage_.k.read(job_.k, k_);
#pragma unroll
    for (int t = 0; t < kChunk; t += kWidth) {
      grads_[kQuery][t / kWidth].unpack(dq_ + t);
      grads_[kMinusKey][t / kWidth].unpack(dk_ + t);
      grads_[kWrite][t / kWidth].unpack(by_written_ + t);
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      q_[t] *= stage_.record.norm_factors[t][0];
      k_[t] *= stage_.record.norm_factors[t][1];
      dq_[t] *= grad_factor(kQuery);
      dk_[t] *= grad_factor(kMinusKey);
    }
  }

  __device__ __forceinline__ float grad_factor(Operand operand) const {
    return stage_.record.grad_factors[operand][channel_ / kTile];
  }

  template <KdaGate Gate>
  __device__ __forceinline__ Math::Gated gated(float raw) const {
    return Math::gate<Gate>(raw + bias_, rate_, job_.lower_bound);
  }

  /// The state that the chunk starts from counts as a write of 1 before its first token.
  __device__ __forceinline__ void follow_state() {
    Column decayed;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) decayed[i] = i ? decayed[i - 1] * decay_[i] : decay_[i];
    float pull = by_decay_;
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      pull += dq_[i] * q_[i] + dk_[i] * k_[i];
      dg_[i] = pull * decayed[i];
      dq_[i] *= decayed[i];
      dk_[i] *= decayed[i];
      pull *= decay_[i];
    }
  }

  /// Completes token j's gradients, and returns that of its write.
  __device__ __forceinline__ float follow_write(int j) {
    const float* by_score = stage_.record.mix_grads[kScores][j];
    const float* by_overlap = stage_.record.mix_grads[kSolve][j];
    const float beta = stage_.record.betas[j];
    Column decayed, pulls;
    decayed[j] = k_[j] * beta;
    dq_[j] += by_score[j] * decayed[j];
    pulls[j] = by_score[j] * q_[j];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i <= j) continue;
      decayed[i] = decayed[i - 1] * decay_[i];
      dq_[i] += by_score[i] * decayed[i];
      dk_[i] += by_overlap[i] * decayed[i];
      pulls[i] = by_score[i] * q_[i] + by_overlap[i] * k_[i];
    }
    float pull = by_written_[j] * grad_factor(kWrite) + pulls[kChunk - 1];
#pragma unroll
    for (int i = kChunk - 1; i > 0; --i) {
      if (i <= j) continue;
      dg_[i] += pull * decayed[i];
      pull = pull * decay_[i] + pulls[i - 1];
    }
    dk_[j] += pull * beta;
    return pull;
  }

  __device__ __forceinline__ float2 pass_gate() {
    float2 parameters = {};
    if (job_.gate == kKdaGateLog) return parameters;
    Column raw;
    stage_.g.read(job_.g, raw);
    fill_past_end(dg_, 0);
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        const Math::Gated at = gated<gate()>(raw[t]);
        parameters.y += dg_[t] * at.by_log_rate;
        parameters.x += dg_[t] *= at.by_input;
      }
    });
    return parameters;
  }

  __device__ __forceinline__ float total(Pair pair) const {
    float sum = 0;
#pragma unroll
    for (const auto& of_team : memory_.sums) sum += of_team[pair][tile_lane()];
    return sum;
  }

  __device__ __forceinline__ void write_per_head(float sum, float2& parameters) const {
    if (tile_lane() / 2 >= chunk_.tokens) return;
    const int64_t step = chunk_.begin + tile_lane() / 2;
    const Gradients& to = job_.grads;
    if (tile_lane() % 2 == 0) {
      const float slope = activate_beta(job_, read_beta(job_, chunk_.row, step, head_)).slope;
      store_any(to.beta, to.beta.offset(chunk_.row, step, head_, 0), sum * slope);
    } else if (job_.gate_per_head) {
      with_gate(job_.gate, [&](auto gate) {
        const auto at = gated<gate()>(load_any(job_.g, job_.g.offset(chunk_.row, step, head_, 0)));
        parameters = {sum * at.by_input, sum * at.by_log_rate};
      });
      store_any(to.g, to.g.offset(chunk_.row, step, head_, 0), parameters.x);
    }
  }

  __device__ __forceinline__ void pass_norms() {
    if (!job_.l2norm) return;
    const float along = total(kAlongNorms);
    const int first_lane = lane_index() - tile_lane();
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float* factors = stage_.record.norm_factors[t];
      dq_[t] = (dq_[t] - q_[t] * shuffle(along, first_lane + 2 * t)) * factors[0];
      dk_[t] = (dk_[t] - k_[t] * shuffle(along, first_lane + 2 * t + 1)) * factors[1];
    }
  }

  __device__ __forceinline__ void write() {
    const Gradients& to = job_.grads;
    const int member = job_.group > 1 ? head_ % job_.group : 0;
    if (job_.group > 1) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        float2& sum = memory_.group_sums[t][channel_];
        if (member > 0) dq_[t] += sum.x, dk_[t] += sum.y;
        sum = {dq_[t], dk_[t]};
      }
    }
    stage_.q.write(to.q, dq_);
    stage_.k.write(to.k, dk_);
    if (!job_.gate_per_head) stage_.g.write(to.g, dg_);
    __syncthreads();
    if (!job_.gate_per_head) stage_.g.flush(to.g, chunk_, head_, job_.key_size);
    if (member + 1 < job_.group) return;
    stage_.q.flush(to.q, chunk_, head_ / job_.group, job_.key_size);
    stage_.k.flush(to.k, chunk_, head_ / job_.group, job_.key_size);
  }

  const Job& job_;
  const Piece chunk_;
  const int head_, channel_;
  BlockMemory<T, Keys>& memory_;
  Stage<T, Keys>& stage_;
  Pack<T, kWidth> grads_[kOperands][kChunk / kWidth];
  Column q_, k_, decay_, dq_, dk_, dg_, by_written_;
  float by_decay_, rate_, bias_;
};

/// A chunk of a stretch, and one of the value heads that share a query head.
struct Turn {
  int chunk, member;

  __device__ __forceinline__ Turn next(int group) const {
    return member + 1 < group ? Turn{chunk, member + 1} : Turn{chunk + 1, 0};
  }
};

template <class T, int Keys>
__device__ __forceinline__ void finish_stretch(const Job& job, const Piece& stretch, uint32_t slot,
                                               int first_head) {
  constexpr int kStages = Stage<T, Keys>::kCount;
  auto& stages = dynamic_shared<BlockMemory<T, Keys>>()->stages;
  const int64_t first_chunk =
      job.chunks.first(job, stretch.sequence) + stretch.index * kStretchChunks;
  const auto chunk_of = [&](Turn turn) {
    Piece chunk = stretch;
    chunk.begin += turn.chunk * kChunk;
    chunk.tokens = lesser(stretch.tokens - turn.chunk * kChunk, kChunk);
    return chunk;
  };
  const auto record_of = [&](Turn turn) -> Record<T>& {
    return job.record<T>(first_chunk + turn.chunk, first_head + turn.member);
  };
  const auto fetch = [&](Turn turn, int stage) {
    if (chunk_of(turn).tokens <= 0) return;
    stages[stage].fetch(job, chunk_of(turn), first_head + turn.member, record_of(turn));
  };

  if constexpr (kStages > 1) fetch({}, 0);
  int stage = 0;
#pragma unroll 1
  for (Turn turn = {}; chunk_of(turn).tokens > 0; turn = turn.next(job.group)) {
    const int head = first_head + turn.member;
    if constexpr (kStages == 1) {
      __syncthreads();
      fetch(turn, 0);
    }
    ChunkGradients<T, Keys> gradients(job, chunk_of(turn), head, record_of(turn), stages[stage]);
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (kStages > 1) fetch(turn.next(job.group), stage ^= 1);
    const float2 terms = gradients.run();
    if (!job.parameter_sums) continue;
    float2& sums =
        job.parameter_sums[(int64_t{slot} * job.value_heads + head) * Keys + threadIdx.x];
    if (turn.chunk == 0) {
      sums = terms;
    } else {
      // Only this thread adds here, so the order is fixed. Atomics spare it the wait for a load.
      atomicAdd(&sums.x, terms.x);
      atomicAdd(&sums.y, terms.y);
    }
  }
}

template <class T, int Keys>
__global__ void __launch_bounds__(Keys, (kScaled<T> ? 384 : 256) / Keys)
    finish_stretches(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<T>(job, [&](uint32_t slot) {
    const int head = job.first_head + split_off(slot, job.round_heads / job.group) * job.group;
    const Piece stretch = job.stretches.find(job, slot);
    if (stretch.tokens == 0 || !job.wants(stretch.sequence, head)) return;
    finish_stretch<T, Keys>(job, stretch, slot, head);
  });
}

}  // namespace

template <class T>
void finish(const Context& context, const Round& round) {
  with_key_size(round, [&](auto keys) {
    using Memory = BlockMemory<T, keys()>;
    launch_job(context, finish_stretches<T, keys()>, round,
               round.stretches.count * (round.round_heads / round.group), keys(),
               sizeof(Memory) - (round.group > 1 ? 0 : sizeof(Memory::group_sums)));
  });
}

template void finish<Float16>(const Context&, const Round&);
template void finish<float>(const Context&, const Round&);

}  // namespace polykern::kda
