// Takes the records' gradients back to q, k, g and beta, in float32. A block takes one stretch of
// one query head, chunk by chunk and value head by value head, with a thread for each channel.
//
// Fetching instructions limits this kernel, so the gates are in loops that are not unrolled.
#include "math/reductions.cuh"
#include "ops/kda/gpu/decay_gradients.cuh"
#include "ops/kda/gpu/float32/staged_tokens.cuh"

namespace polykern::kda::float32 {
namespace {

template <int Keys>
struct BlockMemory {
  Record record;  // Without what follows it.
  // Each comes in as an input, and goes out as that input's gradient. q's place also serves the
  // gates' loops.
  StagedTokens<Keys> q, k, g;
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

template <int Keys>
class Finish {
  using Memory = BlockMemory<Keys>;
  static constexpr int kWidth = 4;

  /// This thread's channel of the record's gradients, which bypass shared memory.
  struct RecordGrads {
    Pack<float, kWidth> operands[kOperands][kChunk / kWidth];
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
    records_ = reinterpret_cast<char*>(&job.record(first_chunk, first_head_));
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      corners_[i] =
          tensor(i).offset(stretch.row, stretch.begin, i % 3 == kG ? first_head_ : query_head, 0);
    }
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (Turn turn = {}; tokens(turn) > 0; turn = turn.next(job_.group)) {
      __syncthreads();
      fetch(turn);
      const RecordGrads grads = load_grads(turn);
      if (turn.chunk == 0 || job_.group > 1) {
        const GateParameters<1> gate(job_, head(turn), threadIdx.x);
        rate_ = gate.rate(job_), bias_ = gate.bias(job_);
      }
      wait_for_copies<0>();
      __syncthreads();
      take(turn, grads);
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
  __device__ __forceinline__ Record& record(Turn turn) const {
    const int64_t entry = turn.chunk * job_.round_heads + turn.member;
    return *reinterpret_cast<Record*>(records_ + entry * Record::bytes(Keys));
  }

  __device__ __forceinline__ void fetch(Turn turn) const {
    uint4* from = reinterpret_cast<uint4*>(&record(turn)) + threadIdx.x;
    constexpr int kPieces = sizeof memory_.record / 16;
#pragma unroll
    for (int i = 0; i < kPieces; i += Keys) {
      if (i + threadIdx.x < kPieces)
        start_copy(reinterpret_cast<uint4*>(&memory_.record) + threadIdx.x + i, from + i);
    }
    memory_.q.fetch(window(kQ, turn));
    memory_.k.fetch(window(kK, turn));
    memory_.g.fetch(window(kG, turn));
    group_copies();
  }

  __device__ __forceinline__ RecordGrads load_grads(Turn turn) const {
    RecordGrads grads;
    Panel* panels = record(turn).panels(Keys) + threadIdx.x / kSlab * kOperands;
#pragma unroll
    for (int i = 0; i < kOperands * kChunk; i += kWidth) {
      grads.operands[i / kChunk][i % kChunk / kWidth] =
          Pack<float, kWidth>::load(grad_tile(panels[i / kChunk], threadIdx.x % kSlab / kTile)
                                        .at(threadIdx.x % kTile, i % kChunk));
    }
    grads.decay = record(turn).decays()[decay_place(threadIdx.x)];
    return grads;
  }

  __device__ __forceinline__ float& spare(int token) const { return memory_.q.own(token); }

  /// Calls `body(token, gated, its spare's value, its staged gate)` for each token.
  template <class Body>
  __device__ __forceinline__ void for_each_gate(const Body& body) const {
    constexpr int kTogether = 4;
    with_gate(job_.gate, [&](auto gate) {
#pragma unroll 1
      for (int first = 0; first < kChunk; first += kTogether) {
        // All the loads come first, or each would wait for the store before it.
        float raw[kTogether], spares[kTogether];
#pragma unroll
        for (int t = 0; t < kTogether; ++t)
          raw[t] = memory_.g.own(first + t), spares[t] = spare(first + t);
#pragma unroll
        for (int t = 0; t < kTogether; ++t)
          body(first + t, gated<gate()>(raw[t]), spares[t], memory_.g.own(first + t));
      }
    });
  }

  template <KdaGate Gate>
  __device__ __forceinline__ Math::Gated gated(float raw) const {
    return Math::gate<Gate>(raw + bias_, rate_, job_.lower_bound);
  }

  __device__ __forceinline__ void take(Turn turn, const RecordGrads& grads) const {
    const Record& record = memory_.record;
    DecayGradients chunk;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) chunk.q[t] = memory_.q.own(t), chunk.k[t] = memory_.k.own(t);
    for_each_gate([&](int t, const Math::Gated& at, float, auto&) {
      spare(t) = ScalarMath::exp(at.log_decay);
    });
#pragma unroll 1
    for (int t = tokens(turn); t < kChunk; ++t) spare(t) = 1;

    Column by_written;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t % kWidth == 0) {
        grads.operands[kQuery][t / kWidth].unpack(chunk.dq + t);
        grads.operands[kMinusKey][t / kWidth].unpack(chunk.dk + t);
        grads.operands[kWrite][t / kWidth].unpack(by_written + t);
      }
      chunk.decay[t] = spare(t);
      chunk.q[t] *= record.norm_factors[t][0];
      chunk.k[t] *= record.norm_factors[t][1];
    }

    chunk.follow_state(grads.decay);
    SumsByLane<2 * kChunk> along_norms;
    SumsByLane<kChunk> by_beta;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float by_write =
          chunk.follow_write(j, record.betas[j][0], by_written[j], record.mix_grads[kSolve][j],
                             record.mix_grads[kScores][j]);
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
      pass_gates(turn, chunk.dg, parameters);
    }
    memory_.sums[tile_team()][tile_lane()] = along_norms.sum();
    memory_.sums[tile_team()][kTileLanes + tile_lane()] = for_head;
    __syncthreads();

    if (tile_team() == 0) write_for_head(turn, parameters);
    if (job_.l2norm) pass_norms(record, chunk);
    write(turn, chunk);
    if (job_.parameter_sums) add_parameter_terms(turn, parameters);
  }

  /// Adds this thread's terms of the gradients of dt_bias and A_log to `parameters`.
  __device__ __forceinline__ void pass_gates(Turn turn, const Column& dg,
                                             float2& parameters) const {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) spare(t) = dg[t];
#pragma unroll 1
    for (int t = tokens(turn); t < kChunk; ++t) spare(t) = 0;
    for_each_gate([&](int, const Math::Gated& at, float by_log_decay, auto& staged) {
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
  __device__ __forceinline__ void write_for_head(Turn turn, float2& parameters) const {
    const int token = tile_lane() % kChunk;
    if (token >= tokens(turn)) return;
    const float sum = total(kTileLanes + tile_lane());
    const auto store = [&](const Strided<4>& to, float value) {
      const int64_t step = stretch_.begin + turn.chunk * kChunk + token;
      store_any(to, to.offset(stretch_.row, step, head(turn), 0), value);
    };
    if (tile_lane() < kChunk) return store(job_.grads.beta, sum * memory_.record.betas[token][1]);
    if (!job_.gate_per_head) return;
    const float raw = *memory_.g.row(token);
    with_gate(job_.gate, [&](auto gate) {
      const Math::Gated at = gated<gate()>(raw);
      parameters = {sum * at.by_input, sum * at.by_log_rate};
    });
    store(job_.grads.g, parameters.x);
  }

  __device__ __forceinline__ void pass_norms(const Record& record, DecayGradients& chunk) const {
    const float along = total(tile_lane());
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float* factors = record.norm_factors[t];
      chunk.dq[t] = (chunk.dq[t] - chunk.q[t] * team_shuffle(along, 2 * t)) * factors[0];
      chunk.dk[t] = (chunk.dk[t] - chunk.k[t] * team_shuffle(along, 2 * t + 1)) * factors[1];
    }
  }

  __device__ __forceinline__ void write(Turn turn, DecayGradients& chunk) const {
    if (job_.group > 1) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        float2& sum = kTightShared ? group_sums_[t] : memory_.group_sums[t][threadIdx.x];
        if (turn.member > 0) chunk.dq[t] += sum.x, chunk.dk[t] += sum.y;
        sum = {chunk.dq[t], chunk.dk[t]};
      }
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) memory_.q.own(t) = chunk.dq[t], memory_.k.own(t) = chunk.dk[t];
    __syncthreads();
    if (!job_.gate_per_head) memory_.g.flush(window(kGradG, turn));
    if (turn.member + 1 < job_.group) return;
    memory_.q.flush(window(kGradQ, turn));
    memory_.k.flush(window(kGradK, turn));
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

template <int Keys>
__global__ void __launch_bounds__(Keys, 256 / Keys)
    finish_stretches(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t slot = blockIdx.x;
  const int query_head = job.first_head / job.group + split_off(slot, job.round_heads / job.group);
  const Piece stretch = job.stretches.find(job, slot);
  if (stretch.tokens > 0) Finish<Keys>(job, stretch, slot, query_head).run();
}

}  // namespace

void finish(const Context& context, const Job& job) {
  with_key_size(job, [&](auto keys) {
    using Memory = BlockMemory<keys()>;
    const size_t bytes = sizeof(Memory) - (job.group > 1 ? 0 : sizeof(Memory::group_sums));
    launch(context, finish_stretches<keys()>,
           {job.stretches.count * (job.round_heads / job.group), keys(), bytes}, job);
  });
}

}  // namespace polykern::kda::float32
