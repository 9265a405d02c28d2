// contraction.cuh's sums for bfloat16 heads of 128, all at once. The residuals and dO fill shared
// memory, and the checkpoints go straight to registers. So the wgmmas run back to back, where a
// ring of stages makes the block sync for each 16 values. Loops stay rolled where they can, since
// the kernels only just fit the instruction cache.
#pragma once

#include "ops/kda/gpu/tensor_cores/contraction.cuh"

namespace polykern::kda::tensor_cores {

class WholeContraction : public Contraction<kWholeSize> {
  static constexpr int kSteps = kWholeSize / kTile;

  struct alignas(1024) Memory {
    ShortPanel residuals[kSteps][kStretchChunks], grad_out[kWholeSize / kSlab][kStretchChunks];
  };

  /// The stretch and first value head that this block takes next. With no tokens, there is none.
  struct Upcoming {
    Stretch stretch;
    int head;
  };

 public:
  static constexpr bool kWhole = true;
  static constexpr int kMostStages = 1;

  POLYKERN_INLINE static int bytes(const Job&) { return sizeof(Memory); }

  using Contraction::Contraction;

  /// So that the compiler drops the code for other calls, which would crowd the instruction cache.
  __device__ __forceinline__ static void assume_suits(const Job& job) {
    __builtin_assume(job.q.dtype == DType::bfloat16);
    __builtin_assume(job.grads.q.dtype == DType::bfloat16);
    __builtin_assume(job.grads.k.dtype == DType::bfloat16);
    __builtin_assume(job.key_size == kWholeSize), __builtin_assume(job.padded_keys == kWholeSize);
    __builtin_assume(job.padded_values == kWholeSize);
  }

  /// The block is about to take this query head of this stretch.
  __device__ __forceinline__ static void look_ahead(const Job& job, uint32_t stretch, int head) {
    if (threadIdx.x != kThreads / 2) return;
    const int heads = job.round_heads / job.group;
    uint32_t next = stretch * heads + head + gridDim.x;
    const int first = job.first_head + split_off(next, heads) * job.group;
    const bool exists = next < job.schedule.count(Schedule::kStretches);
    upcoming() = {exists ? job.schedule.stretch(job, next) : Stretch{}, first};
  }

  __device__ __forceinline__ void start() {
    const int token = threadIdx.x / 16, column = threadIdx.x % 16 * 8;
    const Strided<4>& grad_out = job_.grads.out;
    const auto* from = grad_out.at<uint16_t>(item_.row, item_.step + token, item_.head, column);
#pragma unroll 1
    for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
      start_copy(memory().grad_out[column / kSlab][chunk].at(token, column % kSlab),
                 moved(from, chunk * kChunk, pitch_of(grad_out)),
                 chunk * kChunk + token < item_.tokens);
    }
    const uint4* residual = job_.residual(item_.head, item_.token, 0)->pieces + threadIdx.x;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, residual += job_.tokens() * 8) {
#pragma unroll
      for (int first = 0; first < 8 * kStretch; first += kThreads) {
        start_copy(reinterpret_cast<uint4*>(memory().residuals[step]) + first + threadIdx.x,
                   residual + first, first + threadIdx.x < 8 * item_.tokens);
      }
    }
    group_copies();
  }

#if POLYKERN_HOPPER
  /// It writes the gradients of v and beta, and scales the sums. The block is then in step, the
  /// memory is free, and all of its copies have arrived.
  __device__ __forceinline__ void run(const StretchScales& scales) {
    group_copies();
    Part states[kDirections][kSteps];
    load_states(kForward, states[kForward]), load_states(kReverse, states[kReverse]);
    wait_for_copies<1>();
    PanelProducts::publish();
    __syncthreads();
    find_dots();

    hopper::fence_operand(states[kForward]), hopper::fence_operand(states[kReverse]);
    hopper::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto add = [&](Tiles& acc, int direction, Operand right, bool adds) {
        hopper::wgmma<BFloat16, kStretchChunks>(acc, states[direction][step].words, right, adds);
      };
      add(reads[kQueries], kForward, grad_out(step), step > 0);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        add(reads[kKeys], kForward, residuals(step, kGradResidualColumn, part), step + part > 0);
        add(writes, kReverse, residuals(step, kResidualColumn, part), step + part > 0);
      }
    }
    hopper::wgmma_commit();
    write_grad_v(scales.betas);
    finish_products();
    hopper::fence_operand(states[kForward]), hopper::fence_operand(states[kReverse]);
    find_through(states);
    wait_for_copies<0>();
    __syncthreads();
    scale(scales);
  }

  /// Asks the L2 cache for what the block reads next, while it is busy with arithmetic.
  __device__ __forceinline__ void prefetch_next() const {
    const bool same = (item_.head + 1) % job_.group;
    const Item next(job_, same ? Stretch(item_) : upcoming().stretch,
                    same ? item_.head + 1 : upcoming().head);
    const int token = threadIdx.x % kStretch, which = uniform_team() / 2;
    if (token >= next.tokens) return;
    const Strided<4>& from = which == 0   ? job_.grads.out
                             : which == 1 ? job_.g
                             : which == 2 ? job_.q
                                          : job_.k;
    const int head = which < 2 ? next.head : next.head / job_.group;
    const int bytes = from.dtype == DType::float32 ? 4 : 2;
    const char* row = static_cast<const char*>(from.data) +
                      from.offset(next.row, next.step + token, head, 0) * bytes;
    if (which != 1 || !job_.gate_per_head) prefetch(row), prefetch(row + 128);
    if (token > 0 || which > kDirections) return;
    if (which == kDirections) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step)
        hopper::prefetch_bulk(job_.residual(next.head, next.token, step),
                              next.tokens * sizeof(Residuals));
    } else if (const Checkpoint* whole = next.checkpoint(job_, which)) {
      hopper::prefetch_bulk(whole, kSteps * kTeams * sizeof(Checkpoint));
    }
  }

#else
  __device__ void run(const StretchScales&) {}
  __device__ void prefetch_next() const {}
#endif

 private:
  __device__ __forceinline__ static Memory& memory() { return *dynamic_shared<Memory>(); }
  __device__ __forceinline__ static Upcoming& upcoming() {
    __shared__ Upcoming next;
    return next;
  }

#if POLYKERN_HOPPER
  using Operand = hopper::Operand<false>;

  __device__ __forceinline__ static Operand residuals(int step, int column, int part) {
    return Operand::at(memory().residuals) +
           (step * sizeof memory().residuals[0] + (column + part * kTile) * sizeof(BFloat16));
  }
  __device__ __forceinline__ static Operand grad_out(int step) {
    return Operand::at(memory().grad_out) + (step / kSlabTiles * sizeof memory().grad_out[0] +
                                             step % kSlabTiles * kTile * sizeof(BFloat16));
  }

  __device__ __forceinline__ void load_states(int direction, Part (&to)[kSteps]) const {
    if (const Checkpoint* from = item_.checkpoint(job_, direction)) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        to[step] = transposed(from[step * kTeams + tile_team()]);
      return;
    }
    const StateView state = job_.given(item_.sequence, item_.head, direction)
                                .from(tile_team() * kTile + 2 * tile_row(0), tile_column(0));
    const bool exists = job_.given(item_.sequence, item_.head, direction).data;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) to[step] = {};
    // Each turn moves the parts down by one, so that the loop need not be unrolled.
#pragma unroll 1
    for (int step = 0; step < (exists ? kSteps : 0); ++step) {
#pragma unroll
      for (int i = 1; i < kSteps; ++i) to[i - 1] = to[i];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair =
            state.data + i % 2 * state.key_pitch + (step * kTile + i / 2 * 8) * state.value_pitch;
        to[kSteps - 1].words[i] = pack_pair<BFloat16>(pair[0], pair[state.value_pitch]);
      }
    }
  }

  /// The first warpgroup has U and the second dO, which has no low part.
  __device__ __forceinline__ void find_dots() {
    const bool keys = uniform_team() < kStretchChunks;
    hopper::fence_operand(dots[0]);
#pragma unroll 1
    for (int step = 0; step < (keys ? 0 : kSteps); step += 2) {
      hopper::wgmma_fence();
#pragma unroll
      for (int n = 0; n < 4; ++n)
        add_dots(grad_out(step) + n / 2 * kTile * sizeof(BFloat16), step + n / 2, n % 2);
      hopper::wgmma_commit();
    }
#pragma unroll 1
    for (int step = 0; step < (keys ? kSteps : 0); ++step) {
      hopper::wgmma_fence();
#pragma unroll
      for (int n = 0; n < 3; ++n)
        add_dots(residuals(step, kGradResidualColumn, n / 2), step, n % 2);
      hopper::wgmma_commit();
    }
    hopper::wgmma_wait();
    hopper::fence_operand(dots[0]);
  }

  __device__ __forceinline__ void add_dots(Operand left, int step, int part) {
    hopper::wgmma<BFloat16, kStretchChunks>(dots[0], left, residuals(step, kResidualColumn, part));
  }

  __device__ __forceinline__ void find_through(const Part (&states)[kDirections][kSteps]) {
    Accumulator products = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const TileWords& w = states[kReverse][step].words;
      multiply_add(products, states[kForward][step], Part{{ w[0], w[2], w[1], w[3] }});
    }
    const int row = tile_row(0);
    if (tile_lane() % 4 != row / 2) return;
    through[0] = row % 2 ? products.x[1] : products.x[0];
    through[1] = row % 2 ? products.x[7] : products.x[6];
  }

  /// The gradient of v is beta U.
  __device__ __forceinline__ void write_grad_v(const float* betas) const {
    const int token = threadIdx.x / 2 % kStretch, column = threadIdx.x % 2 * 8;
    const int first = threadIdx.x / (2 * kStretch) * (kSteps / 2);
    auto* to = job_.grads.v.at<BFloat16>(item_.row, item_.step + token, item_.head, 0) + column;
    const float beta = betas[token];
#pragma unroll 1
    for (int i = 0; i < kSteps / 2; ++i) {
      ShortPanel& panel = memory().residuals[first + i][token / kChunk];
      float high[8], low[8];
      load_pairs<8>(panel.at(token % kChunk, kGradResidualColumn + column), high);
      load_pairs<8>(panel.at(token % kChunk, kGradResidualColumn + kTile + column), low);
#pragma unroll
      for (int n = 0; n < 8; ++n) high[n] = (high[n] + low[n]) * beta;
      if (token < item_.tokens) store_pairs<8>(to + (first + i) * kTile, high);
    }
  }
#endif
};

}  // namespace polykern::kda::tensor_cores
