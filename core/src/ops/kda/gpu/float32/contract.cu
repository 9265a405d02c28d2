// The backward pass's sums over values, which replace each record by its gradient:
//
//   dQ = dO S^T    dK = -U S^T    dW = R G^T    dD = sum(S * G)    dM = dO R^T    dL = -U R^T
//
// With R and U known, key channels are independent. A block takes a slab of them for one stretch,
// and each team 16 channels. For each 16 values in turn, the team replays S forward and G backward
// from their checkpoints. Each team also fetches one chunk's share, and sums its dM or dL.
#include "math/reductions.cuh"
#include "ops/kda/gpu/float32/chunks.cuh"

namespace polykern::kda::float32 {
namespace {

static_assert(kStretchChunks == kSlabTiles);

struct BlockMemory {
  /// Then there is one stage, and the checkpoints are read where they lie.
  static constexpr bool kCramped = kTightShared;
  static constexpr int kStages = kCramped ? 1 : 2;

  /// Nothing needs G before the first chunk or S after the last, so those chunks' Q and K, and W,
  /// are left out.
  Panel operands[kStretchChunks * kOperands - kOperands];
  float decays[kStretchChunks][kSlab];
  float4 mix_grads[kMixes][2][kSlabThreads];
  struct Stage {
    StoredTile residuals[kStretchChunks][kDirections];
    StoredTile checkpoints[kCramped ? 1 : kDirections][kCramped ? 1 : kSlabTiles];
    Padded<float, kStretch, kTile> grad_out;
  } stages[kStages];

  __device__ __forceinline__ Panel& operand(int chunk, int which) {
    return operands[chunk * kOperands + which - kWrite];
  }
};

class Contraction {
  using Memory = BlockMemory;
  using Stage = Memory::Stage;

 public:
  __device__ __forceinline__ Contraction(const Job& job, const Piece& stretch, uint32_t slot,
                                         int head, int slab)
      : job_(job),
        tokens_(stretch.tokens),
        slab_(slab),
        channel_(tile_team() * kTile),
        corner_(job.grads.out.offset(stretch.row, stretch.begin, head, 0)),
        memory_(*dynamic_shared<Memory>()) {
    const int64_t first = job.chunks.first(job, stretch.sequence) + stretch.index * kStretchChunks;
    records_ = reinterpret_cast<char*>(&job.record(first, head));
    residuals_ = job.residual(first + (has_chunk(tile_team()) ? tile_team() : 0), head, 0);
    checkpoints_ = job.checkpoint(slot, head, tile_team() % kDirections) + slab * kSlabTiles;
  }

  __device__ __forceinline__ void run() {
    fetch_record(tile_team());
    fetch_values(0);
    // Once at least, so that the records' copies have arrived before they are overwritten.
#pragma unroll 1
    for (int first = 0; first == 0 || first < job_.value_size; first += kTile) {
      Stage& stage = memory_.stages[first / kTile % Memory::kStages];
      if (Memory::kCramped && first > 0) {
        __syncthreads();
        fetch_values(first);
      }
      wait_for_copies<0>();
      __syncthreads();
      if (!Memory::kCramped && first + kTile < job_.value_size) fetch_values(first + kTile);
      add_values(stage, first / kTile);
#pragma unroll
      for (int mix = 0; mix < kMixes; ++mix) {
        if (owns(mix)) add_mix_grad(stage, mix, first > 0);
      }
    }
    write();
  }

 private:
  __device__ __forceinline__ bool has_chunk(int chunk) const { return chunk * kChunk < tokens_; }
  __device__ __forceinline__ bool owns(int mix) const {
    return slab_ == (job_.padded_keys > kSlab ? mix : 0);
  }
  __device__ __forceinline__ Record& record(int chunk) const {
    const int64_t pitch = int64_t{job_.round_heads} * Record::bytes(job_.padded_keys);
    return *reinterpret_cast<Record*>(records_ + chunk * pitch);
  }
  __device__ __forceinline__ Panel& panel(Record& record, int which) const {
    return record.panels(job_.padded_keys)[slab_ * kOperands + which];
  }

  /// A chunk past the sequence's end changes nothing: it is zeros with a decay of 1.
  __device__ __forceinline__ void fetch_record(int chunk) const {
    Record& from = record(has_chunk(chunk) ? chunk : 0);
#pragma unroll
    for (int which = 0; which < kOperands; ++which) {
      if (chunk == (which == kWrite ? kStretchChunks - 1 : 0)) continue;
      start_team_copy(&memory_.operand(chunk, which), &panel(from, which), sizeof(Panel),
                      has_chunk(chunk));
    }
    float* decays = memory_.decays[chunk];
    if (has_chunk(chunk)) {
      start_team_copy(decays, from.decays() + slab_ * kSlab, kSlab * sizeof(float));
    } else {
      decays[tile_lane()] = decays[tile_lane() + kTileLanes] = 1;
    }
  }

  __device__ __forceinline__ void fetch_values(int first) const {
    Stage& stage = memory_.stages[first / kTile % Memory::kStages];
    const int team = tile_team(), first_tile = first / kTile;
#pragma unroll
    for (int way = 0; way < kDirections; ++way) {
      start_team_copy(&stage.residuals[team][way],
                      residuals_ + way * job_.value_tiles() + first_tile,
                      sizeof stage.residuals[0][0], has_chunk(team));
    }
    if (!Memory::kCramped && team < kDirections) {
      start_team_copy(stage.checkpoints[team], checkpoints_ + first_tile * job_.key_tiles(),
                      sizeof stage.checkpoints[0]);
    }
    const Strided<4>& grad = job_.grads.out;
    start_token_copy(stage.grad_out, grad, corner_ + first * grad.inner_stride(), tokens_,
                     job_.value_size - first);
    group_copies();
  }

  __device__ __forceinline__ void decay(Accumulator& state, int chunk) const {
    const float* decays = memory_.decays[chunk] + channel_ + decay_place(tile_row(0));
#pragma unroll
    for (int i = 0; i < 8; ++i) state.x[i] *= decays[i & 2];
  }

  __device__ __forceinline__ Left<float> transposed(int chunk, Operand which) const {
    return Left<float>(
        Accumulator::load<Read::transposed>(memory_.operand(chunk, which), 0, channel_));
  }

  /// Residuals and checkpoints lie transposed, with a row for each value.
  __device__ __forceinline__ void add_values(Stage& stage, int first_tile) {
    const auto checkpoint = [&](Direction way) {
      if constexpr (Memory::kCramped) {
        const int row = (way - tile_team() % kDirections) * job_.value_tiles() + first_tile;
        return Accumulator::load<Read::transposed>(
            checkpoints_[row * job_.key_tiles() + tile_team()]);
      } else {
        return Accumulator::load<Read::transposed>(stage.checkpoints[way][tile_team()]);
      }
    };
    Accumulator state = checkpoint(kForward), states[kStretchChunks] = {state};
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      auto& residuals = stage.residuals[chunk];
      const Left<float> left(states[chunk]);
      add_product<Read::transposed>(grads_[chunk][kQuery], left, stage.grad_out, chunk * kChunk);
      add_product<Read::plain>(grads_[chunk][kMinusKey], left, residuals[kReverse]);
      if (chunk + 1 == kStretchChunks) break;
      decay(state, chunk);
      add_product<Read::transposed>(state, transposed(chunk, kWrite), residuals[kForward]);
      states[chunk + 1] = state;
    }

    Accumulator grad = checkpoint(kReverse);
#pragma unroll
    for (int chunk = kStretchChunks - 1; chunk >= 0; --chunk) {
      auto& residuals = stage.residuals[chunk];
      add_product<Read::plain>(grads_[chunk][kWrite], Left<float>(grad), residuals[kForward]);
#pragma unroll
      for (int i = 0; i < 8; ++i) decay_grads_[chunk][i / 2 % 2] += states[chunk].x[i] * grad.x[i];
      if (chunk == 0) break;
      decay(grad, chunk);
      add_product<Read::plain>(grad, transposed(chunk, kQuery), stage.grad_out, chunk * kChunk);
      add_product<Read::transposed>(grad, transposed(chunk, kMinusKey), residuals[kReverse]);
    }
  }

  /// These sums wait in shared memory, since the registers are all taken.
  __device__ __forceinline__ Accumulator mix_grad(int mix) const {
    const float4 a = memory_.mix_grads[mix][0][threadIdx.x],
                 b = memory_.mix_grads[mix][1][threadIdx.x];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ __forceinline__ void add_mix_grad(Stage& stage, int mix, bool add) const {
    Accumulator sums = add ? mix_grad(mix) : Accumulator{};
    auto& residuals = stage.residuals[tile_team()];
    const Left<float> left(Accumulator::load<Read::transposed>(residuals[kForward]));
    if (mix == kSolve) {
      add_product<Read::plain>(sums, left, residuals[kReverse]);
    } else {
      add_product<Read::transposed>(sums, left, stage.grad_out, tile_team() * kChunk);
    }
    const float* x = sums.x;
    memory_.mix_grads[mix][0][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    memory_.mix_grads[mix][1][threadIdx.x] = {x[4], x[5], x[6], x[7]};
  }

  __device__ __forceinline__ void write() const {
    const float factors[kOperands] = {float(job_.scale), -1, 1};
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      if (!has_chunk(chunk)) break;
      Record& to = record(chunk);
#pragma unroll
      for (int which = 0; which < kOperands; ++which)
        (grads_[chunk][which] * factors[which]).store(grad_tile(panel(to, which), tile_team()));
      float* decays = to.decays() + slab_ * kSlab + channel_;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = wave_sum(decay_grads_[chunk][half], 4);
        if (tile_lane() % 4 == 0) decays[decay_place(tile_row(2 * half))] = sum;
      }
    }
#pragma unroll
    for (int mix = 0; mix < kMixes; ++mix) {
      if (!owns(mix) || !has_chunk(tile_team())) continue;
      (mix_grad(mix) * factors[mix == kSolve ? kMinusKey : kQuery])
          .store(FloatRows{record(tile_team()).mix_grads[mix][0], kChunk});
    }
  }

  const Job& job_;
  const int tokens_, slab_, channel_;
  const int64_t corner_;
  Memory& memory_;
  char* records_;
  StoredTile *residuals_, *checkpoints_;
  Accumulator grads_[kStretchChunks][kOperands] = {};  // Transposed.
  float decay_grads_[kStretchChunks][2] = {};
};

__global__ void __launch_bounds__(kSlabThreads, 2)
    contract_values(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t slot = blockIdx.x;
  const int slab = split_off(slot, job.padded_keys / kSlab);
  const int head = job.first_head + split_off(slot, job.round_heads);
  const Piece stretch = job.stretches.find(job, slot);
  if (stretch.tokens > 0) Contraction(job, stretch, slot, head, slab).run();
}

}  // namespace

void contract(const Context& context, const Job& job) {
  const int64_t blocks = job.stretches.count * job.round_heads * (job.padded_keys / kSlab);
  launch(context, contract_values, {blocks, kSlabThreads, sizeof(BlockMemory)}, job);
}

}  // namespace polykern::kda::float32
