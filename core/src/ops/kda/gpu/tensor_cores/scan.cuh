// The chunked scan, warp-specialised, with a block for each of routes.cuh's routes. feed.cuh has
// its producers, and sweep.cuh its consumers.
#pragma once

#include "ops/kda/gpu/tensor_cores/sweep.cuh"

namespace polykern::kda::tensor_cores {

template <int Keys, bool Raw>
constexpr int kMostScanThreads =
    (ScanMemory<Keys, Raw>::kMostSlabs + ScanMemory<Keys, Raw>::kProducers) * kSlabThreads;

template <int Keys, bool Raw, bool Outputs>
__global__ void __launch_bounds__((kMostScanThreads<Keys, Raw>), 1)
    scan_spans(const POLYKERN_GRID_CONSTANT Job job) {
  [[maybe_unused]] constexpr bool kMovesRegisters = ScanMemory<Keys, Raw>::kProducers == 2;
  [[maybe_unused]] constexpr int kConsumerRegisters = Outputs ? 168 : 176;
  __shared__ uint32_t drawn;
  Handover(job.stages, job.slabs).prepare();
  const auto reset = [&] { Handover(job.stages, job.slabs).reset(); };
  const int producer = uniform_team() / kSlabTiles - job.slabs;
  if (producer >= 0) {
#if POLYKERN_HOPPER
    if constexpr (kMovesRegisters) hopper::deallocate_registers<256 - kConsumerRegisters>();
#endif
    Routes{job}.for_each(
        drawn, [&](const Route& route) { Feed<Keys, Raw, Outputs>(job, route, producer).run(); },
        reset);
  } else {
#if POLYKERN_HOPPER
    if constexpr (kMovesRegisters) hopper::allocate_registers<kConsumerRegisters>();
#endif
    Routes{job}.for_each(
        drawn, [&](const Route& route) { Sweep<Keys, Raw, Outputs>(job, route).run(); }, reset);
  }
}

template <int Keys, bool Raw>
void start_scan(const Context& context, const Job& given) {
  if constexpr (Keys <= kMostTensorCoreKeys) {
    using Memory = ScanMemory<Keys, Raw>;
    Job job = given;
    const int producers = Memory::producers_on(runs_hopper_code(context));
    const size_t room = most_shared_bytes() - (POLYKERN_CUDA ? 1024 : 16);
    job.stages = 2 * producers, job.lookahead = 1;
    if (Memory::bytes(job) > room) job.stages = 1;
    job.lookahead = producers == 2 ? 4 : 3;
    while (Memory::bytes(job) > room) job.lookahead -= producers;
    job.slabs = fills_gpu_with_single_slabs(job) ? Memory::kMostSlabs : 1;

    const bool outputs = !job.summarising && !job.backward;
    launch(context, outputs ? scan_spans<Keys, Raw, true> : scan_spans<Keys, Raw, false>,
           {Routes{job}.blocks(), dim3((job.slabs + producers) * kSlabThreads), Memory::bytes(job)},
           job);
  }
}

}  // namespace polykern::kda::tensor_cores
