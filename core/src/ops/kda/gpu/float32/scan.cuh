// Carries the state through the chunks of a span, or its gradient back through them. Value columns
// are independent: a block takes a slab of them, and each team keeps 16 columns, transposed, in
// float32 registers. Records arrive in shared memory a few chunks ahead.
//
// When summarising, a span starts from zero, and further blocks start from the identity and see no
// values. That gives the span's affine map, which compose.cu turns into each span's start.
#pragma once

#include "ops/kda/gpu/float32/scan_feed.cuh"

namespace polykern::kda::float32 {

/// `Outputs` is for the forward pass's own scan. Others leave R, U and checkpoints, or summaries.
template <int Keys, Direction Way, bool Outputs>
class Sweep {
  static constexpr int kTiles = Keys / kTile;
  static constexpr bool kAhead = Way == kForward;
  using Feed = ScanFeed<Keys, Outputs || !kAhead>;

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Leg& leg, int head, int slab)
      : job_(job),
        leg_(leg),
        head_(head),
        column_(slab * kSlab + tile_team() * kTile),
        course_(job.spans.steps_of(leg), kAhead),
        first_slot_(job.chunks.first(job, leg.sequence) +
                    (course_.begin - leg.steps.begin) / kChunk),
        feed_(job, course_, job.record(first_slot_, head), kAhead ? job.v : job.grads.out, leg.row,
              head, slab * kSlab) {}

  __device__ __forceinline__ void run() {
    if (job_.summarising &&
        (!leg_.has_boundary(!Way) || (is_identity() && !leg_.has_boundary(Way))))
      return;
    feed_.start();
    start();
    const int64_t first_stretch =
        job_.stretches.first(job_, leg_.sequence) + (course_.begin - leg_.steps.begin) / kStretch;
    const int chunk = course_.chunk_at(0), tile = column_ / kTile;
    residual_ = job_.residual(first_slot_ + chunk, head_, Way) + tile;
    checkpoint_ =
        job_.checkpoint(first_stretch + chunk / kStretchChunks, head_, Way) + tile * kTiles;
#pragma unroll 1
    for (int turn = 0; turn < course_.chunks; ++turn) advance(turn);
    stop();
  }

 private:
  __device__ __forceinline__ bool is_identity() const {
    return !Outputs && column_ >= job_.padded_values;
  }
  /// In value tiles, from one slot to the next that this sweep takes.
  __device__ __forceinline__ int64_t slot_pitch() const {
    return int64_t{job_.round_heads} * job_.value_tiles() * (kAhead ? kDirections : -kDirections);
  }
  __device__ __forceinline__ const Strided<4>& written() const {
    return kAhead ? job_.out : job_.grads.v;
  }

  /// Calls `body(element, address or null)` for this lane's part of a state.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const StateView& whole, const Body& body) {
    const StateView own = whole.from(tile_column(0), column_ + tile_row(0));
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i)
      body(state_[i / 8].x[i % 8], own.at(i / 4 * 8 + i % 2, (i & 2) * 4));
  }

  __device__ __forceinline__ void start() {
    for_each_element(job_.entry_of(leg_, head_, Way, job_.summarising),
                     [](float& element, const float* from) { element = from ? *from : 0; });
    if (!is_identity()) return;
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int key = i / 8 * kTile + tile_column(i % 8), row = column_ + tile_row(i % 8);
      state_[i / 8].x[i % 8] = row == job_.padded_values + key;
    }
  }

  __device__ __forceinline__ void stop() {
    for_each_element(job_.exit_of(leg_, head_, Way, job_.summarising),
                     [](float element, float* to) {
                       if (to) *to = element;
                     });
  }

  __device__ __forceinline__ void keep_checkpoint(int turn) {
    if (turn > 0 && (course_.chunk_at(turn) + !kAhead) % kStretchChunks != 0) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) state_[tile].store(checkpoint_[tile]);
    checkpoint_ += slot_pitch() * kTiles;
  }

  __device__ __forceinline__ void write(int turn, const Accumulator& transposed) {
    const Strided<4>& to = written();
    const int tokens = course_.tokens_at(turn), columns = job_.value_size - column_;
    const int64_t corner = to.offset(leg_.row, course_.step_at(turn), head_, column_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (tile_column(i) >= tokens || tile_row(i) >= columns) continue;
      store_any(to, corner + tile_column(i) * to.strides[1] + tile_row(i) * to.strides[3],
                transposed.x[i]);
    }
  }

  /// The state += `tile` times an operand.
  __device__ __forceinline__ void update(const Accumulator& tile, Panel* panels, Operand right) {
    const Left<float> left(tile);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      add_product<Read::plain>(state_[i], left, panels[i / kSlabTiles * kOperands + right], 0,
                               i % kSlabTiles * kTile);
    }
  }

  /// The formulas of chunks.cuh, all transposed.
  __device__ __forceinline__ void advance(int turn) {
    constexpr Read kMix = kAhead ? Read::transposed : Read::plain;
    constexpr Operand kFirstRead = Outputs ? kQuery : kAhead ? kMinusKey : kWrite;
    const bool keeps = !Outputs && !job_.summarising;
    if (keeps) keep_checkpoint(turn);
    auto& stage = feed_.wait(turn);

    Accumulator reads[1 + Outputs] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Left<float> left(state_[tile]);
      Panel* panels = stage.panels + tile / kSlabTiles * kOperands + kFirstRead;
#pragma unroll
      for (int i = 0; i <= Outputs; ++i)
        add_product<Read::transposed>(reads[i], left, panels[i], 0, tile % kSlabTiles * kTile);
    }
    const auto values = Accumulator::load<Read::transposed>(stage.values, 0, tile_team() * kTile);
    Accumulator solved = kAhead ? values : Accumulator{};
    if constexpr (!kAhead) add_product<kMix>(solved, Left<float>(values), stage.mixes[kScores]);
    feed_.refill(turn);

    decay(stage.decays);
    solved += reads[Outputs];
    add_product<kMix>(solved, Left<float>(solved), stage.mixes[kSolve]);
    update(solved, stage.panels, kAhead ? kWrite : kMinusKey);
    if constexpr (!kAhead) update(values, stage.panels, kQuery);
    if constexpr (Outputs) {
      add_product<kMix>(reads[0], Left<float>(solved), stage.mixes[kScores]);
      write(turn, reads[0]);
    }
    if (keeps) {
      solved.store(*residual_);
      residual_ += slot_pitch();
      if (!kAhead) write(turn, solved);
    }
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
  const Course<> course_;
  const int64_t first_slot_;
  Feed feed_;
  // Where the next of each goes.
  StoredTile *residual_, *checkpoint_;
  Accumulator state_[kTiles];
};

POLYKERN_INLINE int slabs_of(const Job& job) {
  return (job.padded_values + (job.summarising ? job.padded_keys : 0)) / kSlab;
}

template <int Keys, bool Outputs>
__global__ void __launch_bounds__(kSlabThreads, 2)
    scan_spans(const POLYKERN_GRID_CONSTANT Job job) {
  uint32_t item = blockIdx.x;
  const int slab = split_off(item, slabs_of(job));
  const int direction = split_off(item, job.directions());
  const int head = job.first_head + split_off(item, job.round_heads);
  const Leg leg = item < job.sequences.count ? job.spans.first_of(job, item)
                                             : job.spans.after(job, item - job.sequences.count);
  if (leg.count == 0) return;
  if constexpr (!Outputs) {
    if (direction == kReverse) return Sweep<Keys, kReverse, false>(job, leg, head, slab).run();
  }
  Sweep<Keys, kForward, Outputs>(job, leg, head, slab).run();
}

template <int Keys, bool Outputs>
void start_scan(const Context& context, const Job& job) {
  const int64_t legs = job.sequences.count + job.spans.boundaries;
  const int64_t blocks = legs * job.round_heads * job.directions() * slabs_of(job);
  launch(context, scan_spans<Keys, Outputs>, {blocks, kSlabThreads, sizeof(ScanMemory<Keys>)}, job);
}

}  // namespace polykern::kda::float32
