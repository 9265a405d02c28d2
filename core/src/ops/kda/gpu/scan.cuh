// Carries the state through the chunks of a span, or its gradient back through them. Value columns
// are independent: a block takes a slab of them, and each team keeps 16 columns, transposed, in
// float32 registers. Records arrive in shared memory a few chunks ahead.
//
// When summarising, a span starts from zero, and further blocks start from the identity and see no
// values. That gives the span's affine map, which compose.cu turns into each span's start.
#pragma once

#include "ops/kda/gpu/scan_feed.cuh"

namespace polykern::kda {

/// The identity's scale, well clear of float16's subnormals.
constexpr float kIdentity = 256;

/// `Outputs` is for the forward pass's own scan. Others leave R, U and checkpoints, or summaries.
template <class T, int Keys, Direction Way, bool Outputs>
class Sweep {
  static constexpr int kTiles = Keys / kTile;
  static constexpr bool kAhead = Way == kForward;
  using Pipeline = TeamPipeline<T>;
  using Feed = ScanFeed<T, Keys, Outputs || !kAhead>;

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Leg& leg, int head, int slab)
      : job_(job),
        leg_(leg),
        head_(head),
        column_(slab * kSlab + tile_team() * kTile),
        course_(job.spans.steps_of(leg), kAhead),
        first_slot_(job.chunks.first(job, leg.sequence) +
                    (course_.begin - leg.steps.begin) / kChunk),
        units_(job.units<T>(leg.sequence, head)),
        feed_(job, course_, job.record<T>(first_slot_, head), kAhead ? job.v : job.grads.out,
              leg.row, head, slab * kSlab) {}

  __device__ __forceinline__ void run() {
    if (job_.summarising && (!has_exit() || (is_identity() && !has_entry()))) return;
    feed_.start();
    start();
    const int64_t first_stretch =
        job_.stretches.first(job_, leg_.sequence) + (course_.begin - leg_.steps.begin) / kStretch;
    const int chunk = course_.chunk_at(0), tile = column_ / kTile;
    residual_ = job_.residual<T>(first_slot_ + chunk, head_, Way) + tile;
    checkpoint_ =
        job_.checkpoint<T>(first_stretch + chunk / kStretchChunks, head_, Way) + tile * kTiles;
    if constexpr (kScaled<T>) {
      written_ = written().template at<T>(leg_.row, course_.step_at(0) + Tile<T>::piece_row(),
                                          head_, column_ + Tile<T>::piece_column());
    }
#pragma unroll 1
    for (int turn = 0; turn < course_.chunks; ++turn) advance(turn);
    stop();
  }

 private:
  __device__ __forceinline__ bool is_identity() const { return column_ >= job_.padded_values; }
  __device__ __forceinline__ bool has_boundary(int side) const {
    return side ? leg_.index + 1 < leg_.count : leg_.index > 0;
  }
  __device__ __forceinline__ bool has_entry() const { return has_boundary(!kAhead); }
  __device__ __forceinline__ bool has_exit() const { return has_boundary(kAhead); }
  __device__ __forceinline__ FloatRows summary_at(int side) const {
    return job_.summary(leg_.first_boundary + leg_.index + side, head_, Way);
  }
  __device__ __forceinline__ float state_unit() const {
    return kAhead ? units_.state() : units_.grad_state();
  }
  /// In value tiles, from one slot to the next that this sweep takes.
  __device__ __forceinline__ int64_t slot_pitch() const {
    return int64_t{job_.round_heads} * job_.value_tiles() * (kAhead ? kDirections : -kDirections);
  }
  __device__ __forceinline__ const Strided<4>& written() const {
    return kAhead ? job_.out : job_.grads.v;
  }

  /// Calls `body(element, address)` for this lane's part of a caller's state.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const Strided<4>& states, int64_t row,
                                                   const Body& body) {
    float* corner = states.at<float>(row, head_, tile_column(0), column_ + tile_row(0));
    const int keys = job_.key_size - tile_column(0),
              values = job_.value_size - column_ - tile_row(0);
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int key = i / 4 * 8 + i % 2, value = (i & 2) * 4;
      float* address = corner + key * states.strides[2] + value * states.strides[3];
      body(state_[i / 8].x[i % 8], address, key < keys && value < values);
    }
  }

  __device__ __forceinline__ void start() {
    const Strided<4>& given = kAhead ? job_.initial_state : job_.grads.final_state;
    if (!has_entry() && given) {
      for_each_element(given, leg_.sequence, [&](float& element, const float* from, bool inside) {
        element = inside ? *from : 0;
      });
#pragma unroll
      for (Accumulator& tile : state_) tile = tile * Units::inverse(state_unit());
    } else if (has_entry() && !job_.summarising) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        state_[tile] = Accumulator::load<Read::plain>(summary_at(!kAhead), column_, tile * kTile);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTiles * 8; ++i) {
        const int key = i / 8 * kTile + tile_column(i % 8), row = column_ + tile_row(i % 8);
        state_[i / 8].x[i % 8] = !Outputs && row == job_.padded_values + key ? kIdentity : 0;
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
            .store(summary_at(kAhead), column_, tile * kTile);
      }
    } else if (!has_exit() && result && row >= 0) {
      for_each_element(result, row, [&](float element, float* to, bool inside) {
        if (inside) *to = element * state_unit();
      });
    }
    // An operand that overflowed has left its mark on the state.
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) zero_if_finite_ += state_[i / 8].x[i % 8] * 0;
    if (kScaled<T> && zero_if_finite_ != 0) {
      atomicMax(&job_.survey(leg_.sequence, head_).out_of_range, 1u);
    }
  }

  __device__ __forceinline__ void keep_checkpoint(int turn, const Tile<T> (&state)[kTiles]) {
    if (turn > 0 && (course_.chunk_at(turn) + !kAhead) % kStretchChunks != 0) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) state[tile].store(checkpoint_[tile]);
    checkpoint_ += slot_pitch() * kTiles;
  }

  /// Transposed, and in the operands' units.
  __device__ __forceinline__ Accumulator values_of(typename Feed::Stage& stage) const {
    const auto tile =
        Tile<T>::template load<Read::transposed>(stage.values, 0, tile_team() * kTile);
    if constexpr (kScaled<T>) {
      const bool coarse = job_.q.dtype == DType::bfloat16;
      return (coarse ? tile.template as_accumulator<BFloat16>() : tile.as_accumulator()) *
             value_factor_;
    } else {
      return tile;
    }
  }

  __device__ __forceinline__ void write(int turn, const Accumulator& transposed) {
    const Strided<4>& to = written();
    const int tokens = course_.tokens_at(turn), columns = job_.value_size - column_;
    if constexpr (kScaled<T>) {
#pragma unroll
      for (const float element : transposed.x) zero_if_finite_ += element * 0;
      const uint4 piece = (to.dtype == DType::bfloat16 ? Tile<T>::template of<BFloat16>(transposed)
                                                       : Tile<T>::of(transposed))
                              .transposed_piece();
      if (Tile<T>::piece_row() < tokens && Tile<T>::piece_column() < columns) {
        store_streaming(reinterpret_cast<uint4*>(written_), piece);
      }
      written_ += to.strides[1] * (kAhead ? kChunk : -kChunk);
    } else {
      const int64_t corner = to.offset(leg_.row, course_.step_at(turn), head_, column_);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (tile_column(i) >= tokens || tile_row(i) >= columns) continue;
        store_any(to, corner + tile_column(i) * to.strides[1] + tile_row(i) * to.strides[3],
                  transposed.x[i]);
      }
    }
  }

  template <class Tiles>
  __device__ __forceinline__ static void fence_operand(Tiles& tiles) {
#pragma unroll
    for (auto& tile : tiles) Pipeline::fence_operand(tile);
  }

  /// The formulas of chunks.cuh, all transposed.
  __device__ __forceinline__ void advance(int turn) {
    constexpr Read kMix = kAhead ? Read::transposed : Read::plain;
    constexpr Operand kFirstRead = Outputs ? kQuery : kAhead ? kMinusKey : kWrite;
    const bool keeps = !Outputs && !job_.summarising;
    Tile<T> state[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) state[tile] = Tile<T>::of(state_[tile]);
    if (keeps) keep_checkpoint(turn, state);
    auto& stage = feed_.wait(turn);

    Accumulator reads[1 + Outputs] = {};
    fence_operand(state), fence_operand(reads);
    Pipeline::begin();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Pipeline::start_dots(reads, state[tile], stage.panels,
                           tile / kSlabTiles * kOperands + kFirstRead, tile % kSlabTiles * kTile);
    }
    Pipeline::group();
    Accumulator solved = values_of(stage);
    Tile<T> grad_out = Tile<T>::of(solved);
    if constexpr (!kAhead) add_product<kMix>(solved = {}, Left<T>(grad_out), stage.mixes[kScores]);
    feed_.refill(turn);
    Pipeline::wait();
    fence_operand(state), fence_operand(reads);

    decay(stage.decays);
    solved += reads[Outputs];
    add_product<kMix>(solved, Left<T>(Tile<T>::of(solved)), stage.mixes[kSolve]);
    Tile<T> residual = Tile<T>::of(solved);
    if constexpr (Outputs) add_product<kMix>(reads[0], Left<T>(residual), stage.mixes[kScores]);

    const auto pin_update = [&] {
      fence_operand(state_), Pipeline::fence_operand(residual);
      if constexpr (!kAhead) Pipeline::fence_operand(grad_out);
    };
    pin_update();
    Pipeline::begin();
#pragma unroll
    for (int slab = 0; slab < Keys / kSlab; ++slab) {
      const auto add = [&](const Tile<T>& left, Operand right) {
        Pipeline::start_row(state_ + slab * kSlabTiles, left, stage.panels,
                            slab * kOperands + right);
      };
      add(residual, kAhead ? kWrite : kMinusKey);
      if (!kAhead) add(grad_out, kQuery);
    }
    Pipeline::group();
    if constexpr (Outputs) write(turn, reads[0] * units_.out());
    if (keeps) {
      residual.store(*residual_);
      residual_ += slot_pitch();
      if (!kAhead) write(turn, solved * units_.grad_value());
    }
    Pipeline::wait();
    pin_update();
  }

  __device__ __forceinline__ void decay(const float* decays) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float own[4];
      Pack<float, 4>::load(decays + tile * kTile + decay_place(tile_column(0))).unpack(own);
#pragma unroll
      for (int i = 0; i < 8; ++i) state_[tile].x[i] *= own[i / 4 * 2 + i % 2];
    }
  }

  const Job& job_;
  const Leg leg_;
  const int head_, column_;
  const Course course_;
  const int64_t first_slot_;
  const Units units_;
  const float value_factor_ = Units::inverse(kAhead ? units_.value : units_.grad_out);
  Feed feed_;
  // Where the next of each goes.
  StoredTile<T>*residual_, *checkpoint_;
  T* written_;
  float zero_if_finite_ = 0;
  Accumulator state_[kTiles];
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

template <class T, int Keys, bool Outputs>
void start_scan(const Context& context, const Round& round, bool summarising) {
  const int64_t items = round.spans.legs(round) * round.round_heads * round.directions() *
                        slabs_of(round, summarising);
  launch_job(context, scan_spans<T, Keys, Outputs>, round, items, kSlabThreads,
             sizeof(ScanMemory<T, Keys>), summarising);
}

}  // namespace polykern::kda
