// The chunked scan, warp-specialised, with a block for each of tensor_cores/routes.cuh's routes.
// feed.cuh has its producers, and sweep.cuh its consumers.
#include "ops/kda/sm90/sweep.cuh"

namespace polykern::kda::sm90 {
namespace {

template <bool Raw, bool Outputs>
constexpr int kMostThreads = kMostSlabs * kSlabThreads + ScanMemory<Raw, Outputs>::kProducerThreads;

#if POLYKERN_HOPPER
template <bool Raw, bool Outputs>
__device__ __forceinline__ void feed(const Job& job, const Route& route,
                                     ScanMemory<Raw, Outputs>& memory, uint32_t& fill) {
  if constexpr (Raw) {
    Feed<Raw, Outputs>(job, route, memory).run(fill);
  } else {
    with_gate(job.gate, [&](auto gate) {
      job.has_wide_gates() ? Feed<Raw, Outputs, gate(), true>(job, route, memory).run(fill)
                           : Feed<Raw, Outputs, gate(), false>(job, route, memory).run(fill);
    });
  }
}
#endif

template <bool Raw, bool Outputs>
__global__ void __launch_bounds__((kMostThreads<Raw, Outputs>), 1)
    scan_turns(const POLYKERN_GRID_CONSTANT Job job) {
#if POLYKERN_HOPPER
  using Memory = ScanMemory<Raw, Outputs>;
  constexpr int kProducerRegisters = Raw ? 56 : 80, kConsumerRegisters = Raw ? 224 : 176;
  Memory& memory = *hopper::held_shared<Memory>();
  if (threadIdx.x == 0) {
    memory.pipeline.prepare(Memory::kProducerThreads, job.slabs * kSlabThreads);
    for (uint64_t& copied : memory.copied) hopper::mbarrier_init(copied, Memory::kProducerThreads);
  }
  __syncthreads();
  uint32_t fill = 0;
  const auto take_routes = [&](const auto& body) {
    Routes{job}.for_each(memory.drawn, body, [] {});
  };
  if (uniform_team() >= job.slabs * kSlabTiles) {
    hopper::deallocate_registers<kProducerRegisters>();
    take_routes([&](const Route& route) { feed(job, route, memory, fill); });
  } else {
    hopper::allocate_registers<kConsumerRegisters>();
    take_routes([&](const Route& route) { Sweep<Raw, Outputs>(job, route, memory).run(fill); });
  }
#endif
}

template <bool Raw, bool Outputs>
void start(const Context& context, const Job& job) {
  using Memory = ScanMemory<Raw, Outputs>;
  const dim3 threads(job.slabs * kSlabThreads + Memory::kProducerThreads);
  launch(context, scan_turns<Raw, Outputs>, {Routes{job}.blocks(), threads, sizeof(Memory)}, job);
}

}  // namespace

void start_scan(const Context& context, const Job& given) {
  Job job = given;
  job.slabs = fills_gpu_with_single_slabs(job) ? kMostSlabs : 1;
  if (getenv("PK_S")) job.slabs = atoi(getenv("PK_S"));
  if (job.summarising || job.backward) {
    (job.gate_per_head ? start<true, false> : start<false, false>)(context, job);
  } else {
    (job.gate_per_head ? start<true, true> : start<false, true>)(context, job);
  }
}

}  // namespace polykern::kda::sm90
