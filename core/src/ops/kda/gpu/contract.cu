// The backward pass's sums over values, which replace each record by its gradient:
//
//   dQ = dO S^T    dK = -U S^T    dW = R G^T    dD = sum(S * G)    dM = dO R^T    dL = -U R^T
//
// With R and U known, key channels are independent. A block takes a slab of them for one stretch,
// and each team 16 channels. For each 16 values in turn, the team replays S forward and G backward
// from their checkpoints. Each team also fetches one chunk's share, and sums its dM or dL.
#include "math/reductions.cuh"
#include "ops/kda/gpu/chunks.cuh"

namespace polykern::kda {
namespace {

static_assert(kStretchChunks == kSlabTiles);

template <class T>
struct BlockMemory {
  static constexpr int kStageTiles = kScaled<T> && !kTightShared ? 2 : 1,
                       kStageValues = kStageTiles * kTile;
  /// Then there is one stage, and the checkpoints are read where they lie.
  static constexpr bool kCramped = !kScaled<T> && kTightShared;
  static constexpr int kStages = kCramped ? 1 : 2;

  /// Nothing needs G before the first chunk or S after the last, so those chunks' Q and K, and W,
  /// are left out.
  Panel<T> operands[kStretchChunks * kOperands - kOperands];
  float decays[kStretchChunks][kSlab];
  float4 mix_grads[kMixes][2][kSlabThreads];
  struct Stage {
    StoredTile<T> residuals[kStretchChunks][kDirections][kStageTiles];
    StoredTile<T> checkpoints[kStageTiles][kCramped ? 1 : kDirections][kCramped ? 1 : kSlabTiles];
    Padded<T, kStretch, kStageValues> grad_out;
  } stages[kStages];

  __device__ __forceinline__ Panel<T>& operand(int chunk, int which) {
    return operands[chunk * kOperands + which - kWrite];
  }
};

template <class T>
class Contraction {
  using Memory = BlockMemory<T>;
  using Stage = typename Memory::Stage;
  static constexpr int kValues = Memory::kStageValues;

 public:
  __device__ __forceinline__ Contraction(const Job& job, const Piece& stretch, uint32_t slot,
                                         int head, int slab)
      : job_(job),
        tokens_(stretch.tokens),
        slab_(slab),
        channel_(tile_team() * kTile),
        survey_index_(stretch.sequence * job.value_heads + head),
        corner_(job.grads.out.offset(stretch.row, stretch.begin, head, 0)),
        memory_(*dynamic_shared<Memory>()) {
    const int64_t first = job.chunks.first(job, stretch.sequence) + stretch.index * kStretchChunks;
    records_ = reinterpret_cast<char*>(&job.record<T>(first, head));
    residuals_ = job.residual<T>(first + (has_chunk(tile_team()) ? tile_team() : 0), head, 0);
    checkpoints_ = job.checkpoint<T>(slot, head, tile_team() % kDirections) + slab * kSlabTiles;
  }

  __device__ __forceinline__ void run() {
    fetch_record(tile_team());
    fetch_values(0);
    const float grad_out_factor = Units::inverse(units().grad_out);
    // Once at least, so that the records' copies have arrived before they are overwritten.
#pragma unroll 1
    for (int first = 0; first == 0 || first < job_.value_size; first += kValues) {
      Stage& stage = memory_.stages[first / kValues % Memory::kStages];
      if (Memory::kCramped && first > 0) {
        __syncthreads();
        fetch_values(first);
      }
      wait_for_copies<0>();
      if constexpr (kScaled<T>) convert_grad_out(stage, grad_out_factor);
      __syncthreads();
      if (!Memory::kCramped && first + kValues < job_.value_size) fetch_values(first + kValues);
#pragma unroll 1
      for (int tile = 0; tile < Memory::kStageTiles; ++tile) add_values(stage, first / kTile, tile);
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
  __device__ __forceinline__ Record<T>& record(int chunk) const {
    const int64_t pitch = int64_t{job_.round_heads} * Record<T>::bytes(job_.padded_keys);
    return *reinterpret_cast<Record<T>*>(records_ + chunk * pitch);
  }
  __device__ __forceinline__ Panel<T>& panel(Record<T>& record, int which) const {
    return record.panels(job_.padded_keys)[slab_ * kOperands + which];
  }
  __device__ __forceinline__ Units units() const {
    if constexpr (kScaled<T>) return Units(job_, job_.surveys[survey_index_]);
    return {};
  }

  /// A chunk past the sequence's end changes nothing: it is zeros with a decay of 1.
  __device__ __forceinline__ void fetch_record(int chunk) const {
    Record<T>& from = record(has_chunk(chunk) ? chunk : 0);
#pragma unroll
    for (int which = 0; which < kOperands; ++which) {
      if (chunk == (which == kWrite ? kStretchChunks - 1 : 0)) continue;
      start_team_copy(&memory_.operand(chunk, which), &panel(from, which), sizeof(Panel<T>),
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
    Stage& stage = memory_.stages[first / kValues % Memory::kStages];
    const int team = tile_team(), first_tile = first / kTile;
#pragma unroll
    for (int way = 0; way < kDirections; ++way) {
      start_team_copy(stage.residuals[team][way],
                      residuals_ + way * job_.value_tiles() + first_tile,
                      sizeof stage.residuals[0][0], has_chunk(team));
    }
    if (const int tile = team / kDirections; !Memory::kCramped && tile < Memory::kStageTiles) {
      start_team_copy(stage.checkpoints[tile][team % kDirections],
                      checkpoints_ + (first_tile + tile) * job_.key_tiles(),
                      sizeof stage.checkpoints[0][0]);
    }
    const Strided<4>& grad = job_.grads.out;
    start_token_copy<T, kStretch, kValues>(stage.grad_out, grad,
                                           corner_ + first * grad.inner_stride(), tokens_,
                                           job_.value_size - first);
    group_copies();
  }

  /// Each thread takes the pieces that it fetched.
  __device__ __forceinline__ void convert_grad_out(Stage& stage, float factor) const {
    for_each_piece<T, kStretch, kValues, kSlabThreads>([&](int token, int column) {
      uint4& piece = *reinterpret_cast<uint4*>(stage.grad_out.at(token, column));
      const Tile<T> raw = {{piece.x, piece.y, piece.z, piece.w}};
      const bool coarse = job_.q.dtype == DType::bfloat16;
      const auto [words] = Tile<T>::of(
          (coarse ? raw.template as_accumulator<BFloat16>() : raw.as_accumulator()) * factor);
      piece = {words[0], words[1], words[2], words[3]};
    });
  }

  __device__ __forceinline__ void decay(Accumulator& state, int chunk) const {
    const float* decays = memory_.decays[chunk] + channel_ + decay_place(tile_row(0));
#pragma unroll
    for (int i = 0; i < 8; ++i) state.x[i] *= decays[i & 2];
  }

  __device__ __forceinline__ Left<T> transposed(int chunk, Operand which) const {
    return Left<T>(
        Tile<T>::template load<Read::transposed>(memory_.operand(chunk, which), 0, channel_));
  }

  /// Residuals and checkpoints lie transposed, with a row for each value.
  __device__ __forceinline__ void add_values(Stage& stage, int first_tile, int tile) {
    const int value = tile * kTile;
    const auto checkpoint = [&](Direction way) {
      if constexpr (Memory::kCramped) {
        const int row = (way - tile_team() % kDirections) * job_.value_tiles() + first_tile;
        return Tile<T>::template load<Read::transposed>(
            checkpoints_[row * job_.key_tiles() + tile_team()]);
      } else {
        return Tile<T>::template load<Read::transposed>(stage.checkpoints[tile][way][tile_team()]);
      }
    };
    Tile<T> states[kStretchChunks] = {checkpoint(kForward)};
    Accumulator state = states[0].as_accumulator();
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      auto& residuals = stage.residuals[chunk];
      const Left<T> left(states[chunk]);
      add_product<Read::transposed>(grads_[chunk][kQuery], left, stage.grad_out, chunk * kChunk,
                                    value);
      add_product<Read::plain>(grads_[chunk][kMinusKey], left, residuals[kReverse][tile]);
      if (chunk + 1 == kStretchChunks) break;
      decay(state, chunk);
      add_product<Read::transposed>(state, transposed(chunk, kWrite), residuals[kForward][tile]);
      states[chunk + 1] = Tile<T>::of(state);
    }

    Tile<T> rounded = checkpoint(kReverse);
    Accumulator grad = rounded.as_accumulator();
#pragma unroll
    for (int chunk = kStretchChunks - 1; chunk >= 0; --chunk) {
      auto& residuals = stage.residuals[chunk];
      add_product<Read::plain>(grads_[chunk][kWrite], Left<T>(rounded), residuals[kForward][tile]);
      const Accumulator before =
          chunk + 1 == kStretchChunks ? state : states[chunk].as_accumulator();
#pragma unroll
      for (int i = 0; i < 8; ++i) decay_grads_[chunk][i / 2 % 2] += before.x[i] * grad.x[i];
      if (chunk == 0) break;
      decay(grad, chunk);
      add_product<Read::plain>(grad, transposed(chunk, kQuery), stage.grad_out, chunk * kChunk,
                               value);
      add_product<Read::transposed>(grad, transposed(chunk, kMinusKey), residuals[kReverse][tile]);
      rounded = Tile<T>::of(grad);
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
#pragma unroll
    for (int tile = 0; tile < Memory::kStageTiles; ++tile) {
      auto& residuals = stage.residuals[tile_team()];
      const Left<T> left(Tile<T>::template load<Read::transposed>(residuals[kForward][tile]));
      if (mix == kSolve) {
        add_product<Read::plain>(sums, left, residuals[kReverse][tile]);
      } else {
        add_product<Read::transposed>(sums, left, stage.grad_out, tile_team() * kChunk,
                                      tile * kTile);
      }
    }
    const float* x = sums.x;
    memory_.mix_grads[mix][0][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    memory_.mix_grads[mix][1][threadIdx.x] = {x[4], x[5], x[6], x[7]};
  }

  __device__ __forceinline__ void write() const {
    const Units unit = units();
    // By dO and by U.
    const float by_query = unit.grad_out * float(job_.scale), by_key = -unit.grad_value();
    const float factors[kOperands] = {unit.state() * by_query, unit.state() * by_key,
                                      unit.value * unit.grad_state()};
    float zero_if_finite = 0;
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      if (!has_chunk(chunk)) break;
      Record<T>& to = record(chunk);
#pragma unroll
      for (int which = 0; which < kOperands; ++which) {
        const Accumulator& grad = grads_[chunk][which];
        const float own_unit = unit_for(grad), factor = factors[which] * own_unit;
        Tile<T>::of(kScaled<T> ? grad * fast_reciprocal(own_unit) : grad)
            .store(grad_tile<T>(panel(to, which), tile_team()));
        if (tile_lane() == 0) to.grad_factors[which][slab_ * kSlabTiles + tile_team()] = factor;
        zero_if_finite += factor * 0;
      }
      float* decays = to.decays() + slab_ * kSlab + channel_;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = wave_sum(decay_grads_[chunk][half], 4) * unit.state() * unit.grad_state();
        if (tile_lane() % 4 == 0) decays[decay_place(tile_row(2 * half))] = sum;
        zero_if_finite += sum * 0;
      }
    }
#pragma unroll
    for (int mix = 0; mix < kMixes; ++mix) {
      if (!owns(mix) || !has_chunk(tile_team())) continue;
      (mix_grad(mix) * (unit.value * (mix == kSolve ? by_key : by_query)))
          .store(FloatRows{record(tile_team()).mix_grads[mix][0], kChunk});
    }
    if (kScaled<T> && zero_if_finite != 0) atomicMax(&job_.surveys[survey_index_].out_of_range, 1u);
  }

  /// Puts a tile's largest element near the top of float16's range. It passes over NaN, which the
  /// scan has reported.
  __device__ __forceinline__ static float unit_for(const Accumulator& tile) {
    if constexpr (!kScaled<T>) return 1;
    float largest = 0x1p-60f;
#pragma unroll
    for (const float element : tile.x) largest = fmaxf(largest, fabsf(element));
    return __uint_as_float(team_max(__float_as_uint(largest)) & kInfinityBits) * 0x1p-14f;
  }

  const Job& job_;
  const int tokens_, slab_, channel_;
  const int64_t survey_index_, corner_;
  Memory& memory_;
  char* records_;
  StoredTile<T>*residuals_, *checkpoints_;
  Accumulator grads_[kStretchChunks][kOperands] = {};  // Transposed.
  float decay_grads_[kStretchChunks][2] = {};
};

template <class T>
__global__ void __launch_bounds__(kSlabThreads, kScaled<T> ? 3 : 2)
    contract_values(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<T>(job, [&](uint32_t slot) {
    const int slab = split_off(slot, job.padded_keys / kSlab);
    const int head = job.first_head + split_off(slot, job.round_heads);
    const Piece stretch = job.stretches.find(job, slot);
    if (stretch.tokens == 0 || !job.wants(stretch.sequence, head)) return;
    Contraction<T>(job, stretch, slot, head, slab).run();
  });
}

}  // namespace

template <class T>
void contract(const Context& context, const Round& round) {
  const int64_t items = round.stretches.count * round.round_heads * (round.padded_keys / kSlab);
  launch_job(context, contract_values<T>, round, items, kSlabThreads, sizeof(BlockMemory<T>));
}

template void contract<Float16>(const Context&, const Round&);
template void contract<float>(const Context&, const Round&);

}  // namespace polykern::kda
