// The chunked scan, warp-specialised. Value columns are independent, so a block takes one or two
// slabs of them over one span of one head. feed.cuh has its producers, and sweep.cuh its consumers.
//
// When summarising, a span starts from zero, and further slabs start from the identity and see no
// values. That gives the span's affine map, which compose.cu turns into each span's start.
#pragma once

#include "ops/kda/gpu/tensor_cores/sweep.cuh"

namespace polykern::kda::tensor_cores {

/// How the scan's work is numbered.
struct Routes {
  const Job& job;

  POLYKERN_INLINE int groups() const {
    return ceil_div(job.padded_values + (job.summarising ? job.padded_keys : 0), job.slabs * kSlab);
  }
  /// The spans that start at boundaries come first, since they are long. Summaries are only for
  /// sequences that have those, whose first spans are found through them.
  POLYKERN_INLINE int64_t count(int64_t sequences) const {
    const int64_t legs =
        job.spans.boundaries + (job.summarising ? job.spans.boundaries : sequences);
    return legs * job.round_heads * job.directions() * groups();
  }

  /// Its leg's count is 0 if there is nothing to do.
  __device__ __forceinline__ Route find(uint32_t item) const {
    const int first_slab = split_off(item, groups()) * job.slabs;
    const auto way = Direction(split_off(item, job.directions()));
    const int head = job.first_head + split_off(item, job.round_heads);
    const bool first = item >= job.spans.boundaries;
    if (first) item -= job.spans.boundaries;
    if (first && !job.summarising) {
      const int64_t sequence = job.schedule.sequence(Schedule::kChunked, item);
      return {job.spans.first_of(job, sequence), head, first_slab, way};
    }
    Leg leg = job.spans.after(job, item);
    if (first) leg.count *= leg.index-- == 1;
    const bool linear = first_slab * kSlab >= job.padded_values;
    if (job.summarising && (!leg.has_boundary(!way) || (linear && (first || way == kReverse))))
      leg.count = 0;
    return {leg, head, first_slab, way};
  }

  /// A packed batch's spans differ in length, so its blocks draw the next one when they are done.
  template <class Body>
  __device__ __forceinline__ void for_each(uint32_t& drawn, const Body& body) const {
    const uint32_t items = count(job.schedule.count(Schedule::kChunked));
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < items; item = team_shuffle(drawn, 0)) {
      if (const Route route = find(item); route.leg.count > 0) body(route);
      if (!job.schedule.listed()) return;
      Handover::sync_block();
      if (threadIdx.x == 0) {
        // Each item ends with one draw, and the last leaves the count at 0 for the next kernel.
        uint32_t* draws = job.schedule.counts + Schedule::kLists;
        const uint32_t before = atomicAdd(draws, 1u);
        if (before + 1 == items) *draws = 0;
        drawn = gridDim.x + before;
        Handover(job.stages, job.slabs).reset();
      }
      Handover::sync_block();
    }
  }
};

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
  const int producer = uniform_team() / kSlabTiles - job.slabs;
  if (producer >= 0) {
#if POLYKERN_HOPPER
    if constexpr (kMovesRegisters) hopper::deallocate_registers<256 - kConsumerRegisters>();
#endif
    Routes{job}.for_each(
        drawn, [&](const Route& route) { Feed<Keys, Raw, Outputs>(job, route, producer).run(); });
  } else {
#if POLYKERN_HOPPER
    if constexpr (kMovesRegisters) hopper::allocate_registers<kConsumerRegisters>();
#endif
    Routes{job}.for_each(drawn,
                         [&](const Route& route) { Sweep<Keys, Raw, Outputs>(job, route).run(); });
  }
}

/// Two slabs in a block share its operands, but one alone has the shorter critical path.
inline bool fills_gpu_with_single_slabs(Job job) {
  job.slabs = 1;
  const Sequences& batch = job.sequences;
  const int64_t most = job.schedule.most[Schedule::kChunked];
  // The host can't tell how many of a packed batch's sequences are long.
  const int64_t sequences = batch.packed() ? lesser(most, ceil_div(batch.length, 1024)) : most;
  const int64_t legs = job.spans.boundaries ? job.spans.boundaries - batch.rows : sequences;
  const int groups = Routes{job}.groups();
  return groups > 1 && legs * job.round_heads * job.directions() * groups > multiprocessor_count();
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

    const int64_t items = Routes{job}.count(job.schedule.most[Schedule::kChunked]);
    const int64_t blocks =
        job.schedule.listed() ? lesser<int64_t>(items, multiprocessor_count()) : items;
    const bool outputs = !job.summarising && !job.backward;
    launch(context, outputs ? scan_spans<Keys, Raw, true> : scan_spans<Keys, Raw, false>,
           {blocks, dim3((job.slabs + producers) * kSlabThreads), Memory::bytes(job)}, job);
  }
}

}  // namespace polykern::kda::tensor_cores
