// A persistent block of the backward pass's last stage. Each of its crews takes one stretch of one
// value head at a time: first contraction.cuh's sums, and then what its kind of gate needs.
#pragma once

#include "ops/kda/gpu/tensor_cores/channel_pairs.cuh"
#include "ops/kda/sm90/mover.cuh"

namespace polykern::kda::sm90 {

/// A lane's share of a stretch of k or q, or of a gradient: [channel, token]. The tokens are one
/// chunk, and the channels are 8 apart.
using Columns = float[2][kChunk];

#if POLYKERN_HOPPER
/// One warp calls this, after a barrier that follows the diagonal of dA.
__device__ __forceinline__ void write_grad_beta(const Job& job, const Header& header) {
  const Strided<4>& to = job.grads.beta;
  const Task& task = header.task;
#pragma unroll 1
  for (int token = tile_lane(); token < task.tokens; token += kTileLanes) {
    store_any(to, to.offset(task.row, task.step + token, task.head, 0),
              header.grad_betas[token] * header.scales.beta_slopes[token]);
  }
}

template <int Size>
__device__ __forceinline__ void load_column(Matrix<kStretch, Size>& rows, int left,
                                            float (&to)[kChunk]) {
  const BFloat16* own = rows.at(tile_lane(), left);
  load_run(own, to), load_run(own + kTurn * kSlab, to + 8);
}
template <int Size>
__device__ __forceinline__ void store_column(Matrix<kStretch, Size>& rows, int left,
                                             const float (&from)[kChunk]) {
  BFloat16* own = rows.at(tile_lane(), left);
  store_run(own, from), store_run(own + kTurn * kSlab, from + 8);
}

/// Puts the gradients of k and q in the place of the tokens. Those that are given treat the L2
/// norms as constants, so their parts along k and q come off. All of a crew's computers call this.
template <int Size, int Warps, int Room>
__device__ __forceinline__ void finish_readers(const Job& job, Columns (&grads)[kReaders],
                                               Matrix<kStretch, Size> (&tokens)[kReaders],
                                               const StretchScales& scales,
                                               float4 (&scratch)[Warps][Room], int warp) {
  static_assert(Room >= 2 * kTileLanes);
  if (job.l2norm) {
    Columns raw[kReaders];
    float along[kReaders * kChunk];
#pragma unroll
    for (int n = 0; n < 2 * kReaders; ++n)
      load_column(tokens[n / 2], warp * kTile + n % 2 * 8, raw[n / 2][n % 2]);
#pragma unroll
    for (int n = 0; n < kReaders * kChunk; ++n) {
      const int which = n / kChunk, t = n % kChunk;
      along[n] = raw[which][0][t] * grads[which][0][t] + raw[which][1][t] * grads[which][1][t];
    }
    sum_over_rows(along);
    sync_wave();
    store_pairs<4>(&scratch[warp][tile_lane()].x, along);
    Crew<Size>::sync_computers();
    float terms[4];
#pragma unroll
    for (int other = 0; other < Warps; ++other) {
      load_pairs<4>(&scratch[other][tile_lane()].x, terms);
#pragma unroll
      for (int i = 0; i < 4; ++i) along[i] = other ? along[i] + terms[i] : terms[i];
    }
    const int row = tile_row(0);
    load_pairs<4>(scales.squared_norms[row / 4] + StretchOrder::first_token() + row % 4 * 4, terms);
    float4* const totals = scratch[warp] + kTileLanes;
    totals[tile_lane()] = {along[0] * terms[0], along[1] * terms[1], along[2] * terms[2],
                           along[3] * terms[3]};
    sync_wave();
#pragma unroll
    for (int n = 0; n < kReaders * kChunk; ++n) {
      const int which = n / kChunk, t = n % kChunk;
      if (n % 4 == 0) load_pairs<4>(&totals[n + tile_lane() % 4].x, terms);
#pragma unroll
      for (int c = 0; c < 2; ++c) grads[which][c][t] -= terms[n % 4] * raw[which][c][t];
    }
  }
#pragma unroll
  for (int n = 0; n < 2 * kReaders; ++n)
    store_column(tokens[n / 2], warp * kTile + n % 2 * 8, grads[n / 2][n % 2]);
}

template <class Gate>
__device__ __forceinline__ void compute(const Job& job, CrewMemory<Gate>& memory, int warp) {
  using Crew = sm90::Crew<Gate::kSize>;
  typename Gate::Earlier earlier;
#pragma unroll 1
  for (uint32_t fill = 0;; ++fill) {
    memory.operands_pipeline.consumer_wait(fill);
    auto& header = memory.header(fill);
    if (header.task.tokens == 0) return;
    // The movers can't do this for their copies, which they don't wait for.
    hopper::fence_async_proxy();
    Sums<Gate::kSize> sums(job, header.task, memory.operands, warp, [&] {
      write_grad_v<typename Gate::Order>(job, header.task, memory.operands, header.scales.betas);
    });
    if constexpr (Crew::kDotsReplaceOperands) {
      Crew::sync_computers();
    } else {
      memory.operands_pipeline.consumer_release_alone(fill);
    }
    memory.tokens_pipeline.consumer_wait(fill);
    Gate gate(job, memory, header, sums, warp);
    Columns grads[kReaders];
    gate.run(grads);
    // A lone crew has its next header before its tokens.
    if (!Crew::kDotsReplaceOperands)
      prefetch_checkpoints(job, memory.header(fill + 1).task, threadIdx.x);
    if constexpr (Crew::kDotsReplaceOperands) memory.operands_pipeline.consumer_release_alone(fill);
    gate.finish(grads, earlier);
    memory.tokens_pipeline.consumer_release_alone(fill);
  }
}
#endif

template <class Gate>
__global__ void __launch_bounds__(hopper::kHopperThreads, 1)
    stretch_gradients(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  using Crew = sm90::Crew<Gate::kSize>;
  auto* const crews = dynamic_shared<CrewMemory<Gate>>();
  if (threadIdx.x < Crew::kCount) {
    // A mover arrives once itself, and once through its copies.
    crews[threadIdx.x].operands_pipeline.prepare(2 * Crew::kMovers, Crew::kComputers);
    crews[threadIdx.x].tokens_pipeline.prepare(2 * Crew::kMovers, Crew::kComputers);
  }
  __syncthreads();
  const int warp = uniform_team();
  if (warp >= hopper::kConsumerWarps) {
    hopper::deallocate_registers<56>();
    return Mover<Gate>(job, *hopper::hold(crews + Crew::of_mover(), 0)).run();
  }
  hopper::allocate_registers<224>();
  compute(job, *hopper::hold(crews + Crew::of_computer(), 0),
          Crew::kCount > 1 ? warp & Crew::kWarps - 1 : warp);
#endif
}

template <class Gate>
void launch_gradients(const Context& context, const Job& job) {
  constexpr size_t kBytes = Crew<Gate::kSize>::kCount * sizeof(CrewMemory<Gate>);
  static_assert(kBytes <= 227 << 10);
  launch(context, stretch_gradients<Gate>, {job.gradient_blocks(), hopper::kHopperThreads, kBytes},
         job);
}

}  // namespace polykern::kda::sm90
