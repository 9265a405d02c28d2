// The backward pass's sums over values, which replace each record by its gradient:
//
//   dQ = dO S^T    dK = -U S^T    dW = R G^T    dD = sum(S * G)    dM = dO R^T    dL = -U R^T
//
// With R and U known, key channels are independent. A block takes a slab of them for one stretch,
// and each 32 lanes 16 channels. For each 16 values in turn, those lanes replay S forward and G
// backward from their checkpoints.
#include "gpu/wave.cuh"
#include "ops/kda/chunks.cuh"

namespace polykern::kda {
namespace {

template <class T>
struct alignas(16) BlockMemory {
  /// The values that are here at once.
  static constexpr int kValues = kScaled<T> ? kSlab : kTile;

  PaddedRow<T, kSlab> operands[kOperands][kStretch];
  PaddedRow<T, kValues> residuals[kDirections][kStretch], grad_out[kStretch];
  PaddedRow<T, kSlab> checkpoints[kDirections][kValues];
  float decay[kStretchChunks][kSlab];
};

template <class T>
class Contraction {
  static constexpr int kValues = BlockMemory<T>::kValues;

 public:
  __device__ __forceinline__ Contraction(const Job& job, const Piece& stretch, uint32_t slot,
                                         int head, int slab)
      : job_(job),
        stretch_(stretch),
        slot_(slot),
        first_chunk_(job.chunks.first(job, stretch.sequence) + stretch.index * kStretchChunks),
        head_(head),
        slab_(slab),
        channel_(tile_team() * kTile),
        memory_(*dynamic_shared<BlockMemory<T>>()) {}

  __device__ __forceinline__ void run() {
    fetch_records();
    // Once at least, so that the records' copies have arrived before they are overwritten.
    for (int first = 0; first == 0 || first < job_.value_size; first += kValues) {
      if (first > 0) __syncthreads();
      fetch_values(first);
      group_copies();
      wait_for_copies<0>();
      __syncthreads();
#pragma unroll 1
      for (int value = 0; value < kValues; value += kTile) add_values(value);
      if (slab_ == 0 && has_chunk(tile_team())) add_mix_grads(tile_team(), first > 0);
    }
    write();
  }

 private:
  __device__ __forceinline__ bool has_chunk(int chunk) const {
    return chunk * kChunk < stretch_.tokens;
  }
  __device__ __forceinline__ int64_t slot_of(int chunk) const {
    return first_chunk_ + (has_chunk(chunk) ? chunk : 0);
  }
  __device__ __forceinline__ Record<T>& record(int chunk) const {
    return job_.record<T>(slot_of(chunk), head_);
  }
  __device__ __forceinline__ Units units() const { return job_.units<T>(stretch_.sequence, head_); }

  /// Chunks past the sequence's end change nothing: they are zeros with a decay of 1.
  __device__ __forceinline__ void fetch_records() const {
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      auto& slab = record(chunk).slab(slab_);
#pragma unroll
      for (int operand = 0; operand < kOperands; ++operand) {
        // Nothing needs S after the last chunk, or G before the first.
        if (chunk == (operand == kWrite ? kStretchChunks - 1 : 0)) continue;
        start_matrix_copy<kChunk, kSlab, kSlabThreads>(memory_.operands[operand] + chunk * kChunk,
                                                       0, slab.operands[operand][0], kSlab,
                                                       has_chunk(chunk));
      }
    }
    const int chunk = threadIdx.x / (kSlab / 4), key = threadIdx.x % (kSlab / 4) * 4;
    if (chunk >= kStretchChunks) return;
    if (has_chunk(chunk))
      return start_copy(memory_.decay[chunk] + key, record(chunk).slab(slab_).decay + key);
    *reinterpret_cast<float4*>(memory_.decay[chunk] + key) = {1, 1, 1, 1};
  }

  __device__ __forceinline__ void fetch_values(int first) const {
#pragma unroll
    for (int way = 0; way < kDirections; ++way) {
#pragma unroll
      for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
        start_matrix_copy<kChunk, kValues, kSlabThreads>(
            memory_.residuals[way] + chunk * kChunk, 0,
            job_.residual<T>(slot_of(chunk), head_, way) + first, job_.padded_values,
            has_chunk(chunk));
      }
#pragma unroll
      for (int tile = 0; tile < kSlabTiles; ++tile) {
        const int row = (slab_ * kSlabTiles + tile) * job_.padded_values + first;
        start_matrix_copy<kValues, kTile, kSlabThreads>(
            memory_.checkpoints[way], tile * kTile,
            job_.checkpoint<T>(slot_, head_, way) + row * kTile, kTile);
      }
    }
    fetch_grad_out(first);
  }

  __device__ __forceinline__ void fetch_grad_out(int first) const {
    const Strided<4>& grad = job_.grads.out;
    const int64_t corner = grad.offset(stretch_.row, stretch_.begin, head_, first);
    const int columns = job_.value_size - first;
    const auto for_each = [&](const auto& body) {
      for_each_piece<T, kStretch, kValues, kSlabThreads>([&](int token, int column) {
        body(&memory_.grad_out[token][column], corner + token * grad.strides[1], column,
             token < stretch_.tokens);
      });
    };
    if constexpr (kScaled<T>) {
      for_each([&](T* to, int64_t offset, int column, bool inside) {
        const bool present = inside && column < columns;
        start_copy(to, static_cast<const T*>(grad.data) + (present ? offset + column : 0), present);
      });
      group_copies();
      const float factor = 1 / units().grad_out;
      wait_for_copies<0>();
      for_each([&](T* at, int64_t, int, bool) {
        Tile<T> piece;
        Pack<T, 8> pack = Pack<T, 8>::load(at);
        memcpy(&piece, &pack, sizeof pack);
        const bool coarse = grad.dtype == DType::bfloat16;
        piece = Tile<T>::of((coarse ? piece.template sums<BFloat16>() : piece.sums()) * factor);
        memcpy(&pack, &piece, sizeof pack);
        pack.store(at);
      });
    } else {
      for_each([&](T* to, int64_t offset, int column, bool inside) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const bool present = inside && column + c < columns;
          to[c] = present ? load_any(grad, offset + (column + c) * grad.strides[3]) : 0;
        }
      });
    }
  }

  __device__ __forceinline__ void decay(Sums& state, int chunk) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) state.x[i] *= memory_.decay[chunk][channel_ + tile_row(i)];
  }

  __device__ __forceinline__ void add_outer(Sums& state, int chunk, Operand operand,
                                            const PaddedRow<T, kValues>* values, int value) const {
    const Left<T> keys(
        load_tile<Read::transposed>(memory_.operands[operand], chunk * kChunk, channel_));
    add_product<Read::plain>(state, keys, values, chunk * kChunk, value);
  }

  __device__ __forceinline__ void add_values(int value) {
    const auto& [residuals, grad_values] = memory_.residuals;
    Tile<T> states[kStretchChunks];
    Sums state = load_tile<Read::transposed>(memory_.checkpoints[kForward], value, channel_).sums();
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      const Left<T> left(states[chunk] = Tile<T>::of(state));
      add_product<Read::transposed>(grads_[chunk][kQuery], left, memory_.grad_out, chunk * kChunk,
                                    value);
      add_product<Read::transposed>(grads_[chunk][kMinusKey], left, grad_values, chunk * kChunk,
                                    value);
      if (chunk + 1 == kStretchChunks) break;
      decay(state, chunk);
      add_outer(state, chunk, kWrite, residuals, value);
    }

    Sums grad = load_tile<Read::transposed>(memory_.checkpoints[kReverse], value, channel_).sums();
#pragma unroll
    for (int chunk = kStretchChunks - 1; chunk >= 0; --chunk) {
      add_product<Read::transposed>(grads_[chunk][kWrite], Left<T>(Tile<T>::of(grad)), residuals,
                                    chunk * kChunk, value);
      const Sums before = states[chunk].sums();
#pragma unroll
      for (int i = 0; i < 8; ++i) decay_grads_[chunk][i / 2 % 2] += before.x[i] * grad.x[i];
      if (chunk == 0) break;
      decay(grad, chunk);
      add_outer(grad, chunk, kQuery, memory_.grad_out, value);
      add_outer(grad, chunk, kMinusKey, grad_values, value);
    }
  }

  /// These are summed in their record, since the registers are all taken.
  __device__ __forceinline__ void add_mix_grads(int chunk, bool add) const {
    const Units unit = units();
#pragma unroll 1
    for (int mix = 0; mix < kMixes; ++mix) {
      float* to = record(chunk).mix_grads[mix][0];
      const Sums earlier = add ? Sums::load<Read::plain>(to, kChunk) : Sums{};
      const auto* right = mix == kSolve ? memory_.residuals[kReverse] : memory_.grad_out;
      Sums sums = {};
#pragma unroll
      for (int value = 0; value < kValues; value += kTile) {
        const Left<T> left(
            load_tile<Read::plain>(memory_.residuals[kForward], chunk * kChunk, value));
        add_product<Read::transposed>(sums, left, right, chunk * kChunk, value);
      }
      const float factor =
          unit.value * (mix == kSolve ? -unit.grad_value() : unit.grad_out * float(job_.scale));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.x[i] = sums.x[i] * factor + earlier.x[i];
      sums.store<Read::plain>(to, kChunk);
    }
  }

  __device__ __forceinline__ void write() const {
    const Units unit = units();
    const float factors[kOperands] = {unit.state() * (unit.grad_out * float(job_.scale)),
                                      -unit.state() * unit.grad_value(),
                                      unit.value * unit.grad_state()};
    float zero_if_finite = 0;
#pragma unroll
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      if (!has_chunk(chunk)) break;
      auto& slab = record(chunk).slab(slab_);
#pragma unroll
      for (int operand = 0; operand < kOperands; ++operand) {
        const Sums& grad = grads_[chunk][operand];
        const float own_unit = unit_for(grad), factor = factors[operand] * own_unit;
        Tile<T>::of(kScaled<T> ? grad * fast_reciprocal(own_unit) : grad)
            .template store<Read::plain>(slab.operand_grads[operand][channel_], kChunk);
        if (tile_lane() == 0) {
          record(chunk).grad_factors[operand][slab_ * kSlabTiles + tile_team()] = factor;
        }
        zero_if_finite += factor * 0;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = wave_sum(decay_grads_[chunk][half], 4) * unit.state() * unit.grad_state();
        if (tile_lane() % 4 == 0) slab.decay[channel_ + tile_row(2 * half)] = sum;
        zero_if_finite += sum * 0;
      }
    }
    if (kScaled<T> && zero_if_finite != 0) {
      atomicMax(&job_.survey(stretch_.sequence, head_).out_of_range, 1u);
    }
  }

  /// Puts a tile's largest element near the top of float16's range. Infinite if one is not finite.
  __device__ __forceinline__ static float unit_for(const Sums& tile) {
    if constexpr (!kScaled<T>) return 1;
    uint32_t largest = __float_as_uint(0x1p-60f);
#pragma unroll
    for (const float element : tile.x) largest = greater(largest, magnitude_bits(element));
    return __uint_as_float(wave_max(largest) & kInfinityBits) * 0x1p-14f;
  }

  const Job& job_;
  const Piece stretch_;
  const uint32_t slot_;
  const int64_t first_chunk_;
  const int head_, slab_, channel_;
  BlockMemory<T>& memory_;
  Sums grads_[kStretchChunks][kOperands] = {};  // Transposed.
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
