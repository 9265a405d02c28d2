// The chunked scan, warp-specialised, with a block for each of tensor_cores/routes.cuh's routes.
// Each turn is fetched, then built if the gate is one a channel, and then swept by a warpgroup for
// each slab. Where a block has one slab, the other's warpgroup fetches, and otherwise the builders
// do.
#include "ops/kda/sm90/builder.cuh"
#include "ops/kda/sm90/fetcher.cuh"
#include "ops/kda/sm90/sweep.cuh"

namespace polykern::kda::sm90 {
namespace {

#if POLYKERN_HOPPER
template <bool Raw, bool Outputs>
struct Roles {
  using Memory = ScanMemory<Raw, Outputs>;
  static constexpr int kAhead = Memory::kStages - 1;

  const Job& job;
  Memory& memory;
  uint32_t fill = 0;

  /// With raw operands, whose copies go straight to the sweeps.
  __device__ __forceinline__ void pass_on(const Route& route) {
    const Turns<Outputs> turns(job, route);
    Fetcher<Raw, Outputs, kSlabThreads> fetcher(job, route, turns, memory);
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
    Fetcher<Raw, Outputs, kSlabThreads, Wide> fetcher(job, route, turns, memory);
#pragma unroll 1
    for (int turn = 0; turn < turns.chunks; ++turn) {
      fetcher.take(turn, fill++);
      if (turn + 2 < turns.chunks) fetcher.prefetch_next();
    }
  }

  template <KdaGate Gate, bool Wide>
  __device__ __forceinline__ void build(const Route& route) {
    const Turns<Outputs> turns(job, route);
    Fetcher<Raw, Outputs, kBuilderThreads, Wide> fetcher(job, route, turns, memory);
    const Builder<Outputs, Gate, Wide> builder(job, route, turns, memory);
    const int fetched = job.slabs == kMostSlabs ? turns.chunks : 0;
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

template <bool Raw>
POLYKERN_INLINE constexpr int threads_for(int slabs) {
  return Raw ? (slabs + 1) * kSlabThreads : kMostSlabs * kSlabThreads + kBuilderThreads;
}

template <bool Raw, bool Outputs>
__global__ void __launch_bounds__(threads_for<Raw>(kMostSlabs), 1)
    scan_turns(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  auto& memory = *hopper::held_shared<ScanMemory<Raw, Outputs>>();
  if (threadIdx.x == 0) {
    memory.pipeline.prepare(Raw ? kSlabThreads : kBuilderThreads, job.slabs * kSlabThreads);
    for (uint64_t& copied : memory.copied)
      hopper::mbarrier_init(copied, job.slabs == kMostSlabs ? kBuilderThreads : kSlabThreads);
  }
  __syncthreads();
  Roles<Raw, Outputs> roles{job, memory};
  const auto take_routes = [&](const auto& body) {
    Routes{job}.for_each(memory.drawn, body, [] {});
  };
  if (uniform_team() >= job.slabs * kSlabTiles) {
    hopper::deallocate_registers<Raw ? 56 : 80>();
    take_routes([&](const Route& route) { roles.produce(route); });
  } else {
    hopper::allocate_registers<Raw ? 224 : 176>();
    take_routes(
        [&](const Route& route) { Sweep<Raw, Outputs>(job, route, memory).run(roles.fill); });
  }
#endif
}

template <bool Raw, bool Outputs>
void start(const Context& context, const Job& job) {
  launch(
      context, scan_turns<Raw, Outputs>,
      {Routes{job}.blocks(), dim3(threads_for<Raw>(job.slabs)), sizeof(ScanMemory<Raw, Outputs>)},
      job);
}

}  // namespace

void start_scan(const Context& context, const Job& given) {
  Job job = given;
  job.slabs = fills_gpu_with_single_slabs(job) ? kMostSlabs : 1;
  if (job.summarising || job.backward) {
    (job.gate_per_head ? start<true, false> : start<false, false>)(context, job);
  } else {
    (job.gate_per_head ? start<true, true> : start<false, true>)(context, job);
  }
}

}  // namespace polykern::kda::sm90
