// Carries the state through the chunks of a span, or its gradient back through them. Value columns
// are independent: a block takes a slab of them, and each 32 lanes keep 16 columns, transposed, in
// float32 registers. Records arrive in shared memory a few chunks ahead.
//
// When summarising, a span starts from zero, and further blocks start from the identity and see no
// values. That gives the span's affine map, which gpu_compose.cu turns into each span's start.
#include "ops/kda/chunks.cuh"

namespace polykern::kda {
namespace {

/// The identity's scale, well clear of float16's subnormals.
constexpr float kIdentity = 256;

template <class T, int Keys>
struct alignas(16) Stage {
  static constexpr int kCount = kScaled<T> ? (Keys <= 128 ? 4 : 3) : (Keys <= 128 ? 2 : 1);

  PaddedRow<T, Keys> operands[kOperands][kChunk];
  PaddedRow<T, kChunk> mixes[kMixes][kChunk];
  PaddedRow<T, kSlab> values[kChunk];  // v or dO. Beside float16 operands, in their own dtype.
  float decay[Keys];
};

/// `Outputs` is for the forward pass's own scan. The others leave R, U and checkpoints, or
/// summaries.
template <class T, int Keys, Direction Way, bool Outputs>
class Sweep {
  static constexpr int kTiles = Keys / kTile, kStages = Stage<T, Keys>::kCount;
  static constexpr bool kAhead = Way == kForward;

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Leg& leg, int head, int slab)
      : job_(job),
        leg_(leg),
        head_(head),
        steps_(job.spans.steps_of(leg)),
        chunks_(ceil_div(steps_.end - steps_.begin, kChunk)),
        first_slot_(job.chunks.first(job, leg.sequence) +
                    (steps_.begin - leg.steps.begin) / kChunk),
        first_stretch_(job.stretches.first(job, leg.sequence) +
                       (steps_.begin - leg.steps.begin) / kStretch),
        slab_column_(slab * kSlab),
        column_(slab_column_ + tile_team() * kTile),
        units_(job.units<T>(leg.sequence, head)) {}

  __device__ __forceinline__ void run() {
    if (job_.summarising && (!has_exit() || (is_identity() && !has_entry()))) return;
    Stage<T, Keys>* stages = dynamic_shared<Stage<T, Keys>>();
    const auto fetch_turn = [&](int turn) {
      if (turn < chunks_) fetch(chunk_at(turn), stages[turn % kStages]);
      group_copies();
    };
#pragma unroll 1
    for (int turn = 0; turn < kStages - 1; ++turn) fetch_turn(turn);
    start();
#pragma unroll 1
    for (int turn = 0; turn < chunks_; ++turn) {
      if constexpr (kStages == 1) {
        __syncthreads();
        fetch_turn(turn);
      }
      wait_for_copies<greater(kStages - 2, 0)>();
      __syncthreads();
      if constexpr (kStages > 1) fetch_turn(turn + kStages - 1);
      if (!Outputs && !job_.summarising) keep_checkpoint(chunk_at(turn));
      advance(chunk_at(turn), stages[turn % kStages]);
    }
    stop();
  }

 private:
  __device__ __forceinline__ int chunk_at(int turn) const {
    return kAhead ? turn : chunks_ - 1 - turn;
  }
  __device__ __forceinline__ bool is_identity() const { return slab_column_ >= job_.padded_values; }
  __device__ __forceinline__ bool has_boundary(int side) const {
    return side ? leg_.index + 1 < leg_.count : leg_.index > 0;
  }
  __device__ __forceinline__ bool has_entry() const { return has_boundary(!kAhead); }
  __device__ __forceinline__ bool has_exit() const { return has_boundary(kAhead); }
  __device__ __forceinline__ float* summary_at(int side) const {
    return job_.summary(leg_.first_boundary + leg_.index + side, head_, Way) + column_ * Keys;
  }
  __device__ __forceinline__ float state_unit() const {
    return kAhead ? units_.state() : units_.grad_state();
  }
  __device__ __forceinline__ int tokens_in(int chunk) const {
    return lesser<int64_t>(steps_.end - steps_.begin - int64_t{chunk} * kChunk, kChunk);
  }

  /// Calls `body(element, address)` for this lane's part of a caller's state.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const Strided<4>& states, int64_t row,
                                                   const Body& body) {
    float* corner = states.at<float>(row, head_, 0, 0);
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int key = i / 8 * kTile + tile_column(i % 8), value = column_ + tile_row(i % 8);
      if (key >= job_.key_size || value >= job_.value_size) continue;
      body(state_[i / 8].x[i % 8], corner + key * states.strides[2] + value * states.strides[3]);
    }
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int key = i / 8 * kTile + tile_column(i % 8), row = column_ + tile_row(i % 8);
      state_[i / 8].x[i % 8] = row == job_.padded_values + key ? kIdentity : 0;
    }
    const Strided<4>& given = kAhead ? job_.initial_state : job_.grads.final_state;
    if (!has_entry() && given) {
      const float factor = 1 / state_unit();
      for_each_element(given, leg_.sequence,
                       [&](float& element, const float* from) { element = *from * factor; });
    } else if (has_entry() && !job_.summarising) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        state_[tile] = Sums::load<Read::plain>(summary_at(!kAhead) + tile * kTile, Keys);
      }
    }
  }

  __device__ __forceinline__ void stop() {
    const Strided<4>& result = kAhead ? job_.final_state : job_.grads.initial_state;
    const int64_t row = job_.state_row(leg_.sequence);
    if (!Outputs && job_.summarising) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        (state_[tile] * (is_identity() ? 1 / kIdentity : 1))
            .template store<Read::plain>(summary_at(kAhead) + tile * kTile, Keys);
      }
    } else if (!has_exit() && result && row >= 0) {
      for_each_element(result, row, [&](float element, float* to) {
        *to = element * state_unit();
        zero_if_finite_ += element * state_unit() * 0;
      });
    }
    if (kScaled<T> && zero_if_finite_ != 0) {
      atomicMax(&job_.survey(leg_.sequence, head_).out_of_range, 1u);
    }
  }

  __device__ __forceinline__ void fetch(int chunk, Stage<T, Keys>& stage) const {
    Record<T>& record = job_.record<T>(first_slot_ + chunk, head_);
    constexpr bool kReadsQuery = Outputs || !kAhead;
#pragma unroll
    for (int slab = 0; slab < Keys / kSlab; ++slab) {
#pragma unroll
      for (int operand = kReadsQuery ? kQuery : kMinusKey; operand < kOperands; ++operand) {
        start_matrix_copy<kChunk, kSlab, kSlabThreads>(
            stage.operands[operand], slab * kSlab, record.slab(slab).operands[operand][0], kSlab);
      }
    }
    start_matrix_copy<(kReadsQuery ? kMixes : 1) * kChunk, kChunk, kSlabThreads>(
        stage.mixes[0], 0, record.mixes[0][0], kChunk);
    if (const int key = (kSlabThreads - 1 - threadIdx.x) * 4; key < Keys) {
      start_copy(stage.decay + key, record.slab(key / kSlab).decay + key % kSlab);
    }

    const Strided<4>& values = kAhead ? job_.v : job_.grads.out;
    const int64_t corner =
        values.offset(leg_.row, steps_.begin + int64_t{chunk} * kChunk, head_, slab_column_);
    const int tokens = tokens_in(chunk), columns = job_.value_size - slab_column_;
    for_each_piece<T, kChunk, kSlab, kSlabThreads>([&](int token, int column) {
      const int64_t offset = corner + token * values.strides[1];
      if constexpr (kScaled<T>) {
        const bool present = token < tokens && column < columns;
        start_copy(&stage.values[token][column],
                   static_cast<const T*>(values.data) + (present ? offset + column : 0), present);
      } else {
#pragma unroll
        for (int c = column; c < column + 4; ++c) {
          stage.values[token][c] =
              token < tokens && c < columns ? load_any(values, offset + c * values.strides[3]) : 0;
        }
      }
    });
  }

  __device__ __forceinline__ void keep_checkpoint(int chunk) const {
    const bool due = kAhead ? chunk % kStretchChunks == 0
                            : (chunk + 1) % kStretchChunks == 0 || chunk + 1 == chunks_;
    if (!due) return;
    T* to = job_.checkpoint<T>(first_stretch_ + chunk / kStretchChunks, head_, Way);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Tile<T>::of(state_[tile])
          .template store<Read::plain>(to + (tile * job_.padded_values + column_) * kTile, kTile);
    }
  }

  /// Transposed, and in the operands' units.
  __device__ __forceinline__ Sums values_of(const Stage<T, Keys>& stage) const {
    const Tile<T> tile = load_tile<Read::transposed>(stage.values, 0, tile_team() * kTile);
    if constexpr (kScaled<T>) {
      const bool coarse = job_.q.dtype == DType::bfloat16;
      return (coarse ? tile.template sums<BFloat16>() : tile.sums()) * value_factor_;
    } else {
      return tile;
    }
  }

  __device__ __forceinline__ void write(const Strided<4>& to, int chunk, const Sums& transposed) {
    const int64_t corner =
        to.offset(leg_.row, steps_.begin + int64_t{chunk} * kChunk, head_, column_);
    const int tokens = tokens_in(chunk), columns = job_.value_size - column_;
    if constexpr (kScaled<T>) {
#pragma unroll
      for (const float element : transposed.x) zero_if_finite_ += element * 0;
      const Tile<T> tile = to.dtype == DType::bfloat16 ? Tile<T>::template of<BFloat16>(transposed)
                                                       : Tile<T>::of(transposed);
      tile.template store<Read::transposed>(static_cast<T*>(to.data) + corner, to.strides[1],
                                            tokens, columns);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (tile_column(i) >= tokens || tile_row(i) >= columns) continue;
        store_any(to, corner + tile_column(i) * to.strides[1] + tile_row(i) * to.strides[3],
                  transposed.x[i]);
      }
    }
  }

  /// The formulas of chunks.cuh, all transposed.
  __device__ __forceinline__ void advance(int chunk, const Stage<T, Keys>& stage) {
    constexpr Read kMix = kAhead ? Read::transposed : Read::plain;
    constexpr Operand kReading = kAhead ? kMinusKey : kWrite,
                      kWriting = kAhead ? kWrite : kMinusKey;
    const Sums values = values_of(stage);
    // Two chains of sums wait for each other less than one does.
    Sums halves[2] = {kAhead ? values : Sums{}, {}}, out = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Left<T> state(Tile<T>::of(state_[tile]));
      add_product<Read::transposed>(halves[tile % 2], state, stage.operands[kReading], 0,
                                    tile * kTile);
      if (Outputs)
        add_product<Read::transposed>(out, state, stage.operands[kQuery], 0, tile * kTile);
      const float2 low =
          *reinterpret_cast<const float2*>(stage.decay + tile * kTile + tile_column(0));
      const float2 high =
          *reinterpret_cast<const float2*>(stage.decay + tile * kTile + tile_column(4));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        state_[tile].x[i] *= i < 4 ? (i % 2 ? low.y : low.x) : (i % 2 ? high.y : high.x);
    }
    if constexpr (!kAhead) {
      const Left<T> grad_out(Tile<T>::of(values));
      add_product<kMix>(halves[0], grad_out, stage.mixes[kScores], 0, 0);
      add_to_state(grad_out, stage.operands[kQuery]);
    }

    Sums solved;
#pragma unroll
    for (int i = 0; i < 8; ++i) solved.x[i] = halves[0].x[i] + halves[1].x[i];
    add_product<kMix>(solved, Left<T>(Tile<T>::of(solved)), stage.mixes[kSolve], 0, 0);
    const Tile<T> rounded = Tile<T>::of(solved);
    const Left<T> residual(rounded);
    if (Outputs) add_product<kMix>(out, residual, stage.mixes[kScores], 0, 0);
    add_to_state(residual, stage.operands[kWriting]);

    if constexpr (Outputs) {
      write(job_.out, chunk, out * units_.out());
    } else if (!job_.summarising) {
      rounded.template store<Read::transposed>(
          job_.residual<T>(first_slot_ + chunk, head_, Way) + column_, job_.padded_values);
      if (!kAhead) write(job_.grads.v, chunk, solved * units_.grad_value());
    }
  }

  __device__ __forceinline__ void add_to_state(const Left<T>& left,
                                               const PaddedRow<T, Keys>* right) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      add_product<Read::plain>(state_[tile], left, right, 0, tile * kTile);
    }
  }

  const Job& job_;
  const Leg leg_;
  const int head_;
  const Span steps_;
  const int chunks_;
  const int64_t first_slot_, first_stretch_;
  const int slab_column_, column_;
  const Units units_;
  const float value_factor_ = 1 / (kAhead ? units_.value : units_.grad_out);
  float zero_if_finite_ = 0;
  Sums state_[kTiles];
};

POLYKERN_INLINE int slabs_of(const Round& round, bool summarising) {
  return (round.padded_values + (summarising ? round.padded_keys : 0)) / kSlab;
}

template <class T, int Keys, bool Outputs>
__global__ void __launch_bounds__(kSlabThreads, kScaled<T>&& Keys <= 128 ? 3 : 2)
    scan_spans(const POLYKERN_GRID_CONSTANT Job job) {
  for_each_item<T>(job, [&](uint32_t item) {
    const int slab = split_off(item, slabs_of(job, job.summarising));
    const int direction = split_off(item, job.directions());
    const int head = job.first_head + split_off(item, job.round_heads);
    const Leg leg = job.spans.find(job, item);
    if (leg.count == 0 || !job.wants(leg.sequence, head)) return;
    if constexpr (!Outputs) {
      if (direction == kReverse) return Sweep<T, Keys, kReverse, false>(job, leg, head, slab).run();
    }
    Sweep<T, Keys, kForward, Outputs>(job, leg, head, slab).run();
  });
}

template <class T, int Keys>
void launch_scan(const Context& context, const Round& round, bool summarising) {
  const int64_t items = round.spans.legs(round) * round.round_heads * round.directions() *
                        slabs_of(round, summarising);
  const bool outputs = !summarising && !round.backward;
  launch_job(context, outputs ? scan_spans<T, Keys, true> : scan_spans<T, Keys, false>, round,
             items, kSlabThreads, Stage<T, Keys>::kCount * sizeof(Stage<T, Keys>), summarising);
}

}  // namespace

template <class T>
void scan(const Context& context, const Round& round, bool summarising) {
  with_key_size(round, [&](auto keys) { launch_scan<T, keys()>(context, round, summarising); });
}

template void scan<Float16>(const Context&, const Round&, bool);
template void scan<float>(const Context&, const Round&, bool);

}  // namespace polykern::kda
