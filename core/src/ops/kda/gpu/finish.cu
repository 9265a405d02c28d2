// Takes the records' gradients back to q, k, g and beta, in float32. A block takes one stretch of
// one query head, chunk by chunk and value head by value head, with a thread for each channel.
//
// Fetching instructions limits this kernel, so the gates are in loops that are not unrolled.
#include "math/reductions.cuh"
#include "ops/kda/gpu/decay_gradients.cuh"

namespace polykern::kda {
namespace {

template <class T, int Keys>
struct BlockMemory {
  static constexpr int kStages = kScaled<T> && Keys <= 128 ? 2 : 1;

  struct Stage {
    Record<T> record;  // Without what follows it.
    // Each comes in as an input, and goes out as that input's gradient.
    StagedTokens<T, Keys, sizeof(T)> q, k;
    StagedTokens<T, Keys, sizeof(float)> g;
  } stages[kStages];
  /// For the gates' loops. With float32 operands, q's place serves instead.
  float spare[kScaled<T> ? kChunk * Keys : 4];
  /// Each team's sums over channels: q . dq and k . dk in turn, then k . dw, then dg.
  float sums[Keys / kTileLanes][4 * kChunk];
  /// Of dq and dk. Only there if value heads share them, and the threads don't keep their own.
  float2 group_sums[kTightShared ? 1 : kChunk][Keys];
};

/// A chunk of the stretch, and one of the value heads that share the query head.
struct Turn {
  int chunk, member;

  __device__ __forceinline__ Turn next(int group) const {
    return member + 1 < group ? Turn{chunk, member + 1} : Turn{chunk + 1, 0};
  }
};

template <class T, int Keys>
class Finish {
  using Memory = BlockMemory<T, Keys>;
  using Stage = typename Memory::Stage;
  static constexpr int kStages = Memory::kStages, kWidth = 16 / sizeof(T);

  /// This thread's channel of the record's gradients, which bypass the stage.
  struct RecordGrads {
    Pack<T, kWidth> operands[kOperands][kChunk / kWidth];
    float decay;
  };

 public:
  __device__ __forceinline__ Finish(const Job& job, const Piece& stretch, uint32_t slot,
                                    int query_head)
      : job_(job),
        stretch_(stretch),
        slot_(slot),
        first_head_(query_head * job.group),
        memory_(*dynamic_shared<Memory>()) {
    const int64_t first_chunk =
        job.chunks.first(job, stretch.sequence) + stretch.index * kStretchChunks;
    records_ = reinterpret_cast<char*>(&job.record<T>(first_chunk, first_head_));
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      corners_[i] =
          tensor(i).offset(stretch.row, stretch.begin, i % 3 == kG ? first_head_ : query_head, 0);
    }
  }

  __device__ __forceinline__ void run() {
    if constexpr (kStages > 1) fetch({}, memory_.stages[0]);
    int current = 0;
#pragma unroll 1
    for (Turn turn = {}; tokens(turn) > 0; turn = turn.next(job_.group)) {
      Stage& stage = memory_.stages[current];
      if constexpr (kStages == 1) {
        __syncthreads();
        fetch(turn, stage);
      }
      const RecordGrads grads = load_grads(turn);
      if (turn.chunk == 0 || job_.group > 1) {
        const GateParameters<1> gate(job_, head(turn), threadIdx.x);
        rate_ = gate.rate(job_), bias_ = gate.bias(job_);
      }
      wait_for_copies<0>();
      __syncthreads();
      if constexpr (kStages > 1) fetch(turn.next(job_.group), memory_.stages[current ^= 1]);
      take(turn, stage, grads);
    }
  }

 private:
  enum { kQ, kK, kG, kGradQ, kGradK, kGradG, kTensors };

  __device__ __forceinline__ const Strided<4>& tensor(int i) const {
    if (i < kGradQ) return i == kQ ? job_.q : i == kK ? job_.k : job_.g;
    return i == kGradQ ? job_.grads.q : i == kGradK ? job_.grads.k : job_.grads.g;
  }
  __device__ __forceinline__ int head(Turn turn) const { return first_head_ + turn.member; }
  __device__ __forceinline__ int tokens(Turn turn) const {
    return lesser(stretch_.tokens - turn.chunk * kChunk, kChunk);
  }
  __device__ __forceinline__ Window window(int i, Turn turn) const {
    const int64_t corner =
        corners_[i] + tensor(i).offset(0, turn.chunk * kChunk, i % 3 == kG ? turn.member : 0, 0);
    return {tensor(i), corner, tokens(turn), job_.key_size};
  }
  __device__ __forceinline__ Record<T>& record(Turn turn) const {
    const int64_t entry = turn.chunk * job_.round_heads + turn.member;
    return *reinterpret_cast<Record<T>*>(records_ + entry * Record<T>::bytes(Keys));
  }

  __device__ __forceinline__ void fetch(Turn turn, Stage& stage) const {
    if (tokens(turn) <= 0) return;
    uint4* from = reinterpret_cast<uint4*>(&record(turn)) + threadIdx.x;
    constexpr int kPieces = sizeof stage.record / 16;
#pragma unroll
    for (int i = 0; i < kPieces; i += Keys) {
      if (i + threadIdx.x < kPieces)
        start_copy(reinterpret_cast<uint4*>(&stage.record) + threadIdx.x + i, from + i);
    }
    constexpr int kSector = 32, kRest = Keys * (sizeof(float) + kOperands * kChunk * sizeof(T));
    const char* rest = reinterpret_cast<char*>(record(turn).decays()) + threadIdx.x * kSector;
#pragma unroll
    for (int i = 0; kStages > 1 && i < kRest; i += Keys * kSector) {
      if (i + threadIdx.x * kSector < kRest) prefetch(rest + i);
    }
    stage.q.fetch(window(kQ, turn));
    stage.k.fetch(window(kK, turn));
    stage.g.fetch(window(kG, turn));
    group_copies();
  }

  __device__ __forceinline__ RecordGrads load_grads(Turn turn) const {
    RecordGrads grads;
    Panel<T>* panels = record(turn).panels(Keys) + threadIdx.x / kSlab * kOperands;
#pragma unroll
    for (int i = 0; i < kOperands * kChunk; i += kWidth) {
      grads.operands[i / kChunk][i % kChunk / kWidth] =
          Pack<T, kWidth>::load(grad_tile<T>(panels[i / kChunk], threadIdx.x % kSlab / kTile)
                                    .at(threadIdx.x % kTile, i % kChunk));
    }
    grads.decay = record(turn).decays()[decay_place(threadIdx.x)];
    return grads;
  }

  __device__ __forceinline__ float& spare(Stage& stage, int token) const {
    return kScaled<T> ? memory_.spare[token * Keys + threadIdx.x]
                      : stage.q.template own<float>(token);
  }

  /// Calls `body(token, gated, its spare's value, its staged gate)` for each token.
  template <class Body>
  __device__ __forceinline__ void for_each_gate(Stage& stage, const Body& body) const {
    constexpr int kTogether = 4;
    stage.g.with_held_type(job_.g, [&]<class Held>(Held) {
      with_gate(job_.gate, [&](auto gate) {
#pragma unroll 1
        for (int first = 0; first < kChunk; first += kTogether) {
          // All the loads come first, or each would wait for the store before it.
          float raw[kTogether], spares[kTogether];
#pragma unroll
          for (int t = 0; t < kTogether; ++t) {
            raw[t] = to_float(stage.g.template own<Held>(first + t));
            spares[t] = spare(stage, first + t);
          }
#pragma unroll
          for (int t = 0; t < kTogether; ++t) {
            body(first + t, gated<gate()>(raw[t]), spares[t],
                 stage.g.template own<Held>(first + t));
          }
        }
      });
    });
  }

  template <KdaGate Gate>
  __device__ __forceinline__ Math::Gated gated(float raw) const {
    return Math::gate<Gate>(raw + bias_, rate_, job_.lower_bound);
  }

  __device__ __forceinline__ void take(Turn turn, Stage& stage, const RecordGrads& grads) const {
    const Record<T>& record = stage.record;
    DecayGradients chunk;
    stage.q.read(job_.q, chunk.q);
    stage.k.read(job_.k, chunk.k);
    for_each_gate(stage, [&](int t, const Math::Gated& at, float, auto&) {
      spare(stage, t) = ScalarMath::exp(at.log_decay);
    });
#pragma unroll 1
    for (int t = tokens(turn); t < kChunk; ++t) spare(stage, t) = 1;

    Column by_written;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t % kWidth == 0) {
        grads.operands[kQuery][t / kWidth].unpack(chunk.dq + t);
        grads.operands[kMinusKey][t / kWidth].unpack(chunk.dk + t);
        grads.operands[kWrite][t / kWidth].unpack(by_written + t);
      }
      chunk.decay[t] = spare(stage, t);
      chunk.q[t] *= record.norm_factors[t][0];
      chunk.k[t] *= record.norm_factors[t][1];
      chunk.dq[t] *= record.grad_factors[kQuery][threadIdx.x / kTile];
      chunk.dk[t] *= record.grad_factors[kMinusKey][threadIdx.x / kTile];
    }

    chunk.follow_state(grads.decay);
    SumsByLane<2 * kChunk> along_norms;
    SumsByLane<kChunk> by_beta;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float by_write = chunk.follow_write(
          j, record.betas[j][0], by_written[j] * record.grad_factors[kWrite][threadIdx.x / kTile],
          record.mix_grads[kSolve][j], record.mix_grads[kScores][j]);
      along_norms.push(2 * j, chunk.q[j] * chunk.dq[j]);
      along_norms.push(2 * j + 1, chunk.k[j] * chunk.dk[j]);
      by_beta.push(j, chunk.k[j] * by_write);
    }
    float2 parameters = {};
    float for_head = by_beta.sum();
    if (job_.gate_per_head) {
      SumsByLane<kChunk> by_gate;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) by_gate.push(t, chunk.dg[t]);
      const float sum = by_gate.sum();
      if (tile_lane() >= kChunk) for_head = sum;
    } else {
      pass_gates(turn, stage, chunk.dg, parameters);
    }
    memory_.sums[tile_team()][tile_lane()] = along_norms.sum();
    memory_.sums[tile_team()][kTileLanes + tile_lane()] = for_head;
    __syncthreads();

    if (tile_team() == 0) write_for_head(turn, stage, parameters);
    if (job_.l2norm) pass_norms(record, chunk);
    write(turn, stage, chunk);
    if (job_.parameter_sums) add_parameter_terms(turn, parameters);
  }

  /// Adds this thread's terms of the gradients of dt_bias and A_log to `parameters`.
  __device__ __forceinline__ void pass_gates(Turn turn, Stage& stage, const Column& dg,
                                             float2& parameters) const {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) spare(stage, t) = dg[t];
#pragma unroll 1
    for (int t = tokens(turn); t < kChunk; ++t) spare(stage, t) = 0;
    for_each_gate(stage, [&](int, const Math::Gated& at, float by_log_decay, auto& staged) {
      const float by_input = by_log_decay * at.by_input;
      parameters.x += by_input;
      parameters.y += by_log_decay * at.by_log_rate;
      round_into(staged, by_input);
    });
  }

  __device__ __forceinline__ float total(int index) const {
    float sum = 0;
#pragma unroll
    for (const auto& of_team : memory_.sums) sum += of_team[index];
    return sum;
  }

  /// Half of the lanes write beta's gradient, and half that of a head's one gate.
  __device__ __forceinline__ void write_for_head(Turn turn, Stage& stage,
                                                 float2& parameters) const {
    const int token = tile_lane() % kChunk;
    if (token >= tokens(turn)) return;
    const float sum = total(kTileLanes + tile_lane());
    const auto store = [&](const Strided<4>& to, float value) {
      const int64_t step = stretch_.begin + turn.chunk * kChunk + token;
      store_any(to, to.offset(stretch_.row, step, head(turn), 0), value);
    };
    if (tile_lane() < kChunk) return store(job_.grads.beta, sum * stage.record.betas[token][1]);
    if (!job_.gate_per_head) return;
    float raw;
    stage.g.with_held_type(
        job_.g, [&]<class Held>(Held) { raw = to_float(*stage.g.template row<Held>(token)); });
    with_gate(job_.gate, [&](auto gate) {
      const Math::Gated at = gated<gate()>(raw);
      parameters = {sum * at.by_input, sum * at.by_log_rate};
    });
    store(job_.grads.g, parameters.x);
  }

  __device__ __forceinline__ void pass_norms(const Record<T>& record, DecayGradients& chunk) const {
    const float along = total(tile_lane());
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float* factors = record.norm_factors[t];
      chunk.dq[t] = (chunk.dq[t] - chunk.q[t] * team_shuffle(along, 2 * t)) * factors[0];
      chunk.dk[t] = (chunk.dk[t] - chunk.k[t] * team_shuffle(along, 2 * t + 1)) * factors[1];
    }
  }

  __device__ __forceinline__ void write(Turn turn, Stage& stage, DecayGradients& chunk) const {
    if (job_.group > 1) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        float2& sum = kTightShared ? group_sums_[t] : memory_.group_sums[t][threadIdx.x];
        if (turn.member > 0) chunk.dq[t] += sum.x, chunk.dk[t] += sum.y;
        sum = {chunk.dq[t], chunk.dk[t]};
      }
    }
    stage.q.write(job_.grads.q, chunk.dq);
    stage.k.write(job_.grads.k, chunk.dk);
    __syncthreads();
    if (!job_.gate_per_head) stage.g.flush(window(kGradG, turn));
    if (turn.member + 1 < job_.group) return;
    stage.q.flush(window(kGradQ, turn));
    stage.k.flush(window(kGradK, turn));
  }

  __device__ __forceinline__ void add_parameter_terms(Turn turn, float2 terms) const {
    float2& sums =
        job_.parameter_sums[(int64_t{slot_} * job_.value_heads + head(turn)) * Keys + threadIdx.x];
    if (turn.chunk == 0) {
      sums = terms;
    } else {
      // Only this thread adds here, so the order is fixed. Atomics spare it the wait for a load.
      atomicAdd(&sums.x, terms.x);
      atomicAdd(&sums.y, terms.y);
    }
  }

  const Job& job_;
  const Piece stretch_;
  const uint32_t slot_;
  const int first_head_;
  Memory& memory_;
  char* records_;
  int64_t corners_[kTensors];
  float rate_, bias_;
  mutable float2 group_sums_[kTightShared ? kChunk : 1];
};

template <class T, int Keys>
__global__ void __launch_bounds__(Keys, (kScaled<T> ? 384 : 256) / Keys)
    finish_stretches(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<T>(job, [&](uint32_t slot) {
    const int query_head =
        job.first_head / job.group + split_off(slot, job.round_heads / job.group);
    const Piece stretch = job.stretches.find(job, slot);
    if (stretch.tokens == 0 || !job.wants(stretch.sequence, query_head * job.group)) return;
    Finish<T, Keys>(job, stretch, slot, query_head).run();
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
