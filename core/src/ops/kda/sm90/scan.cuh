// The chunked scan, warp-specialised, with a block for each of tensor_cores/routes.cuh's routes.
// Each turn is fetched, then built if the gate is one a channel, and then swept by a warpgroup for
// each slab. Where a block has one slab, a second slab's warpgroup fetches, and otherwise the
// builders do.
#pragma once

#include "ops/kda/sm90/builder.cuh"
#include "ops/kda/sm90/fetcher.cuh"
#include "ops/kda/sm90/sweep.cuh"

namespace polykern::kda::sm90 {

constexpr int kMostSlabs = kMostSize / kSlab;

#if POLYKERN_HOPPER
template <int Size, bool Raw, bool Outputs>
struct Roles {
  using Memory = ScanMemory<Size, Raw, Outputs>;
  static constexpr int kAhead = Memory::kStages - 1;

  const Job& job;
  Memory& memory;
  uint32_t fill = 0;

  /// With raw operands, whose copies go straight to the sweeps.
  __device__ __forceinline__ void pass_on(const Route& route) {
    const Turns<Outputs> turns(job, route);
    Fetcher<Size, Raw, Outputs, kSlabThreads> fetcher(job, route, turns, memory);
#pragma unroll 1
    for (int turn = -kAhead; turn < turns.chunks; ++turn) {
      if (turn >= 0) {
        wait_for_copies<kAhead - 1>();
        hopper::fence_async_proxy();
        hopper::arrive(memory.pipeline.full_barrier(fill + turn));
      }
      if (const int next = turn + kAhead; next < turns.chunks) fetcher.take(next, fill + next);
      group_copies();
    }
    fill += turns.chunks;
  }

  template <bool Wide>
  __device__ __forceinline__ void fetch(const Route& route) {
    const Turns<Outputs> turns(job, route);
    Fetcher<Size, Raw, Outputs, kSlabThreads, Wide> fetcher(job, route, turns, memory);
#pragma unroll 1
    for (int turn = 0; turn < turns.chunks; ++turn) {
      fetcher.take(turn, fill++);
      if (turn + 2 < turns.chunks) fetcher.prefetch_next();
    }
  }

  template <KdaGate Gate, bool Wide>
  __device__ __forceinline__ void build(const Route& route) {
    const Turns<Outputs> turns(job, route);
    Fetcher<Size, Raw, Outputs, kBuilderThreads<Size>, Wide> fetcher(job, route, turns, memory);
    const Builder<Size, Outputs, Gate, Wide> builder(job, route, turns, memory);
    const int fetched = Size > kSlab && job.slabs > 1 ? turns.chunks : 0;
#pragma unroll 1
    for (int turn = -kAhead; turn < turns.chunks; ++turn) {
      if (turn >= 0) builder.take(turn, fill + turn);
      if (const int next = turn + kAhead; next < fetched) fetcher.take(next, fill + next);
    }
    fill += turns.chunks;
  }

  __device__ __forceinline__ void produce(const Route& route) {
    if constexpr (Raw) {
      pass_on(route);
    } else if (uniform_team() < kMostSlabs * kSlabTiles) {
      job.has_wide_gates() ? fetch<true>(route) : fetch<false>(route);
    } else {
      with_gate(job.gate, [&](auto gate) {
        job.has_wide_gates() ? build<gate(), true>(route) : build<gate(), false>(route);
      });
    }
  }
};
#endif

template <int Size, bool Raw>
POLYKERN_INLINE constexpr int threads_for(int slabs) {
  return Raw ? (slabs + 1) * kSlabThreads : kMostSlabs * kSlabThreads + kBuilderThreads<Size>;
}

template <int Size, bool Raw, bool Outputs>
__global__ void __launch_bounds__(threads_for<Size, Raw>(Size / kSlab), Raw ? kMostSize / Size : 1)
    scan_turns(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  auto& memory = *hopper::held_shared<ScanMemory<Size, Raw, Outputs>>();
  if (threadIdx.x == 0) {
    memory.pipeline.prepare(Raw ? kSlabThreads : kBuilderThreads<Size>, job.slabs * kSlabThreads);
    for (uint64_t& copied : memory.copied)
      hopper::mbarrier_init(copied, job.slabs > 1 ? kBuilderThreads<Size> : kSlabThreads);
  }
  if (job.order.rounds_done && uniform_team() == 0) {
    if (const Route route = Routes{job}.find(blockIdx.x);
        route.leg.count > 0 && route.leg.steps.begin < route.leg.steps.end)
      wait_for_records(job, route, Turns<Outputs>(job, route), 0, memory.kStages);
  }
  __syncthreads();
  Roles<Size, Raw, Outputs> roles{job, memory};
  const auto take_routes = [&](const auto& body) {
    Routes{job}.for_each(memory.drawn, body, [] {});
  };
  if (uniform_team() >= job.slabs * kSlabTiles) {
    hopper::deallocate_registers<Raw ? 56 : 80>();
    take_routes([&](const Route& route) { roles.produce(route); });
    // So that later kernels follow the records too. Other blocks must make way for the next wave.
    if (blockIdx.x + 1 == gridDim.x) wait_for_last_kernel();
  } else {
    hopper::allocate_registers<!Raw ? 176 : Size == kSlab ? 200 : 224>();
    take_routes(
        [&](const Route& route) { Sweep<Size, Raw, Outputs>(job, route, memory).run(roles.fill); });
  }
#endif
}

template <int Size, bool Raw, bool Outputs>
void launch_scan(const Context& context, const Job& job) {
  const Grid grid = {Routes{job}.blocks(), dim3(threads_for<Size, Raw>(job.slabs)),
                     sizeof(ScanMemory<Size, Raw, Outputs>)};
  (job.order.rounds_done ? launch_dependent<Job>
                         : launch<Job>)(context, scan_turns<Size, Raw, Outputs>, grid, job);
}

template <int Size>
void start_scan(const Context& context, const Job& given) {
  Job job = given;
  // After the summaries, the records have ended.
  if (job.spans.boundaries && !job.summarising) job.order.rounds_done = nullptr;
  if (job.slabs == 0) job.slabs = fills_gpu_with_single_slabs(job) ? Size / kSlab : 1;
  if (job.summarising || job.backward) {
    (job.gate_per_head ? launch_scan<Size, true, false> : launch_scan<Size, false, false>)(context,
                                                                                           job);
  } else {
    (job.gate_per_head ? launch_scan<Size, true, true> : launch_scan<Size, false, true>)(context,
                                                                                         job);
  }
}

}  // namespace polykern::kda::sm90
