// How a scan is shared out. Value columns are independent, so a block takes one or two slabs of
// them over one span of one head.
//
// When summarising, a span starts from zero, and further slabs start from the identity and see no
// values. That gives the span's affine map, which compose.cu turns into each span's start.
#pragma once

#include "gpu/arch/handover.cuh"
#include "ops/kda/gpu/tensor_cores/job.cuh"

namespace polykern::kda::tensor_cores {

/// What a block scans: some slabs of value columns, over one span of one head.
struct Route {
  Leg leg;
  int head, first_slab;
  Direction way;
};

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

  int64_t blocks() const {
    const int64_t items = count(job.schedule.most[Schedule::kChunked]);
    return job.schedule.listed() ? lesser<int64_t>(items, multiprocessor_count()) : items;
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
  /// One thread then calls `between`, while the block waits.
  template <class Body, class Between>
  __device__ __forceinline__ void for_each(uint32_t& drawn, const Body& body,
                                           const Between& between) const {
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
        between();
      }
      Handover::sync_block();
    }
  }
};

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

}  // namespace polykern::kda::tensor_cores
